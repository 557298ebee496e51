"""Lists a package's modules without running any of them."""

import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec


def walk(package: str, excluded: Sequence[str]) -> list[str]:
    """`package` and all below it. A name that is not found stays, for its check to explain."""
    return list(_walk(package, _folders(package), excluded, frozenset()))


def _folders(name: str) -> list[str]:
    parent, _, child = name.rpartition(".")
    if parent:
        candidates = [os.path.join(folder, child) for folder in _folders(parent)]
        return [folder for folder in candidates if os.path.isdir(folder)]
    # The checked interpreter has the working folder on its path; a console script does not.
    sys.path.insert(0, os.getcwd())
    try:
        specs = (finder.find_spec(name, None) for finder in sys.meta_path)
        spec: ModuleSpec | None = next(filter(None, specs), None)
        folders = (spec and spec.submodule_search_locations) or []
        return [folder for folder in folders if os.path.isdir(folder)]
    finally:
        del sys.path[0]


def _walk(
    name: str, folders: list[str], excluded: Sequence[str], above: frozenset[str]
) -> Iterator[str]:
    is_excluded = any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in excluded)
    if is_excluded or name.endswith(".__main__"):
        return
    folders = [folder for folder in folders if os.path.realpath(folder) not in above]
    above |= set(map(os.path.realpath, folders))
    modules = {module.name: module.ispkg for module in pkgutil.iter_modules(folders)}
    # pkgutil passes over folders with no __init__.py, which import all the same.
    bare = {entry.name for f in folders for entry in os.scandir(f) if entry.is_dir()}
    yield name
    for child in sorted(filter(str.isidentifier, {*modules, *bare} - {"__pycache__"})):
        below = [os.path.join(folder, child) for folder in folders if modules.get(child, True)]
        found = list(_walk(f"{name}.{child}", list(filter(os.path.isdir, below)), excluded, above))
        yield from found if child in modules else found[1:]
