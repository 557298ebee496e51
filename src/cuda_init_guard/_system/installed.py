"""Tells the files that a distribution installed from the user's own."""

import os
import sys
from functools import cache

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
        if any("/".join(below) in _files(record) for record in _records(root).get(below[0], ())):
            return root, os.sep.join(below)
    return "", ""


@cache
def _records(root: str) -> dict[str, list[str]]:
    """Each top-level name in `root` -> the RECORD files that list something under it."""
    try:
        folders = [name for name in os.listdir(root) if name.endswith(".dist-info")]
    except (OSError, ValueError):
        return {}
    records: dict[str, list[str]] = {}
    for record in (os.path.join(root, folder, "RECORD") for folder in folders):
        for name in {path.partition("/")[0] for path in _read(record)}:
            records.setdefault(name, []).append(record)
    return records


@cache
def _files(record: str) -> frozenset[str]:
    return frozenset(_read(record))


def _read(record: str) -> list[str]:
    if not os.path.isfile(record):  # A pipe would block.
        return []
    try:
        with open(record, encoding="utf-8", errors="surrogateescape") as rows:
            return [row.rsplit(",", 2)[0].strip('"') for row in rows]
    except OSError:
        return []
