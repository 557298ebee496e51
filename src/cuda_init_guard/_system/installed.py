"""Tells the files that a distribution installed from the user's own, and names that one."""

import os
import re
import stat
import sys
from functools import cache
from typing import Any

from cuda_init_guard._system.interruptions import pass_on_interruption

Named = tuple[str | None, str | None]
_by_package: dict[tuple[str, str], Named] = {}
_SITE_FOLDERS = ("site-packages", "dist-packages")


def split_installed(file: str, module: str = "") -> tuple[str, str]:
    """(the folder that it was installed into, the path below it), or ("", "").

    Outside site-packages, a file is installed if a RECORD lists it. An editable install's RECORD
    lists only the hook that leads to the sources.
    """
    for name in _SITE_FOLDERS:
        before, marker, below = file.rpartition(f"{os.sep}{name}{os.sep}")
        if marker:
            return before + marker[:-1], below
    return _recorded(file, module) if os.path.isabs(file) else ("", "")


@cache
def _recorded(file: str, module: str) -> tuple[str, str]:
    parts = os.path.normpath(file).split(os.sep)
    depth = module.count(".") + 1 + parts[-1].startswith("__init__.")
    # The module's name gives its root, except for `python -m` and a module loaded by its path.
    depths = (n for n in range(1, len(parts)) if n == depth or os.sep.join(parts[:-n]) in sys.path)
    for count in depths:
        root, below = os.sep.join(parts[:-count]) or os.sep, parts[-count:]
        if _installer(root, "/".join(below)):
            return root, os.sep.join(below)
    return "", ""


def distribution_of(file: str, module: str = "") -> Named:
    """(name, version), or (None, None) for a file that no distribution installed."""
    root, below = split_installed(file, module)
    if not root:
        return None, None
    key = root, _package_folder(root, os.path.dirname(below)) or below
    if key not in _by_package:
        _by_package[key] = _name(root, below.replace(os.sep, "/"))
    return _by_package[key]


@cache
def _package_folder(root: str, folder: str) -> str:
    """The outermost regular package: distributions share namespace packages such as `nvidia`."""
    outer = folder and _package_folder(root, os.path.dirname(folder))
    return outer or folder * os.access(os.path.join(root, folder, "__init__.py"), os.F_OK)


def _metadata() -> Any:
    """importlib_metadata, except in a watched program that has not loaded it.

    Importing it adds a finder to sys.meta_path, and changes what the standard module returns.
    """
    if "importlib_metadata" in sys.modules:
        import importlib_metadata

        return importlib_metadata
    import importlib.metadata

    return importlib.metadata


def _name(root: str, below: str) -> Named:
    package = below.partition("/")[0].removesuffix(".py")
    # Eggs, and what Debian installs, have no RECORD.
    unlisted = (
        folder
        for folder in _metadata_folders(root)
        if not _tops(folder) and package in _text(folder, "top_level.txt").split()
    )
    try:
        if folder := _installer(root, below) or next(unlisted, ""):
            metadata = _metadata().Distribution.at(folder).metadata
            return metadata["Name"], metadata["Version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        pass_on_interruption(error)  # Else somebody's metadata is broken, which loses no finding.
    return None, None


def _installer(root: str, below: str) -> str:
    """The metadata folder whose RECORD lists a file. The likeliest ones are read first."""
    package = below.partition("/")[0].removesuffix(".py").lower().strip("_")
    folders = sorted(_metadata_folders(root), key=lambda f: package not in f[len(root) :].lower())
    top = below.partition("/")[0]
    return next((f for f in folders if top in _tops(f) and _lists(f, below)), "")


@cache
def _tops(folder: str) -> frozenset[str]:
    """The top-level names in a RECORD. Whole ones are not kept: a large one is a megabyte."""
    return frozenset(re.findall(r'(?m)^"?([^/,"\n]+)', _text(folder, "RECORD")))


def _lists(folder: str, below: str) -> bool:
    rows = f"\n{_text(folder, 'RECORD')}"
    return f"\n{below}," in rows or f'\n"{below}",' in rows


@cache
def _metadata_folders(root: str) -> list[str]:
    try:
        names = [name for name in os.listdir(root) if name.endswith((".dist-info", ".egg-info"))]
    except (OSError, ValueError) as error:
        pass_on_interruption(error)
        return []
    return [os.path.join(root, name) for name in sorted(names, key=len)]


def _text(folder: str, name: str) -> str:
    try:
        if stat.S_ISREG(os.stat(path := os.path.join(folder, name)).st_mode):  # A pipe would block.
            with open(path, encoding="utf-8", errors="surrogateescape") as file:
                return file.read()
    except OSError as error:
        pass_on_interruption(error)
    return ""
