"""Names the distribution that installed a file."""

import os
import sys
from functools import cache
from typing import Any

from cuda_init_guard._system.installed import split_installed

Named = tuple[str | None, str | None]
_by_package: dict[tuple[str, str], Named] = {}


def distribution_of(file: str, module: str = "") -> Named:
    """(name, version), or (None, None) for a file that no distribution installed."""
    root, below = split_installed(file, module)
    if not root:
        return None, None
    key = root, _package_folder(root, os.path.dirname(below)) or below
    if key not in _by_package:
        _by_package[key] = _search(root, below.replace(os.sep, "/"))
    return _by_package[key]


@cache
def _package_folder(root: str, folder: str) -> str:
    """The outermost regular package: distributions share namespace packages such as `nvidia`."""
    outer = folder and _package_folder(root, os.path.dirname(folder))
    return outer or (folder if os.path.exists(os.path.join(root, folder, "__init__.py")) else "")


def _metadata() -> Any:
    """importlib_metadata, except in a watched program that has not loaded it.

    Importing it adds a finder to sys.meta_path, and changes what the standard module returns.
    """
    if "importlib_metadata" in sys.modules:
        import importlib_metadata

        return importlib_metadata
    import importlib.metadata

    return importlib.metadata


def _search(root: str, below: str) -> Named:
    """Reads the likeliest file lists first; `packages_distributions()` would read them all."""
    package = below.partition("/")[0].removesuffix(".py")
    try:
        folders = [name for name in os.listdir(root) if name.endswith((".dist-info", ".egg-info"))]
    except OSError:
        return None, None
    wanted = package.lower().strip("_")
    folders.sort(key=lambda name: (wanted not in name.lower(), len(name)))
    for folder in folders:
        try:
            distribution = _metadata().Distribution.at(os.path.join(root, folder))
            files = distribution.read_text("RECORD")
            top_level = "" if files else distribution.read_text("top_level.txt") or ""
            if f"\n{below}," in f"\n{files}" or package in top_level.split():
                metadata = distribution.metadata
                return metadata["Name"], metadata["Version"]
        except (OSError, ValueError, KeyError, TypeError):
            continue  # Somebody's broken metadata is no reason to lose a finding.
    return None, None
