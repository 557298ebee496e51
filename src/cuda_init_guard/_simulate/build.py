"""Compiles the stand-in libraries into the user's cache, and makes processes load them."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from cuda_init_guard._base import SetupError
from cuda_init_guard._system.machine import CARDS_VARIABLE

_SOURCES = Path(__file__).with_name("c")
# Library -> its C files, and the names that it exports although it does not support them.
# Extensions link to those names, and would otherwise fail to load.
_LIBRARIES = {
    "libcuda.so.1": (("driver.c", "runtime.c"), "driver.names"),
    "libnvidia-ml.so.1": (("nvml.c",), "nvml.names"),
}
_FLAGS = ("-shared", "-fPIC", "-O1", "-pthread", "-Wl,-Bsymbolic")


def variables(cards: str, environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ` for a new process to see `cards`, a list of capabilities."""
    folder = _built()
    # LD_PRELOAD splits at spaces; a bare name is then found through LD_LIBRARY_PATH.
    preload = [name if " " in str(folder) else str(folder / name) for name in _LIBRARIES]
    added = {"LD_PRELOAD": preload, "LD_LIBRARY_PATH": [str(folder)]}
    return {CARDS_VARIABLE: cards} | {
        name: ":".join(filter(None, [*paths, environ.get(name)])) for name, paths in added.items()
    }


def load() -> None:
    """Does for a running process what LD_PRELOAD does for a new one."""
    import ctypes

    for name in _LIBRARIES:
        ctypes.CDLL(str(_built() / name), ctypes.RTLD_GLOBAL)


def _built() -> Path:
    if not sys.platform.startswith("linux"):
        raise SetupError("simulate-gpus works on Linux only")
    digest = hashlib.sha256(repr((_FLAGS, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    folder = cache / "cuda-init-guard" / f"simulator-{digest.hexdigest()[:16]}"
    if ":" in str(folder):
        raise SetupError(
            f"the loader cannot use {folder}: set XDG_CACHE_HOME to a path with no ':'"
        )
    try:
        if not _complete(folder):
            _build(folder)
    except OSError as error:
        raise SetupError(
            f"cannot build the simulated GPUs in {folder.parent}: {error}. "
            "Set XDG_CACHE_HOME to a writable folder."
        ) from None
    return folder


def _complete(folder: Path) -> bool:
    return all((folder / name).exists() for name in _LIBRARIES)


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC={chosen[0]} was not found" if chosen else "cc, gcc and clang are not on PATH"
    raise SetupError(f"simulate-gpus needs a C compiler, and {missing}. Install one, or set CC.")


def _build(folder: Path) -> None:
    """Each file appears by an atomic rename, so concurrent builds need no lock."""
    compiler = _compiler()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        for name, (sources, unsupported) in _LIBRARIES.items():
            stubs, library = Path(work, "stubs.c"), Path(work, name)
            stubs.write_text(_stubs((_SOURCES / unsupported).read_text().split()))
            files = [stubs, *(_SOURCES / source for source in sources)]
            done = subprocess.run(
                [*compiler, *_FLAGS, f"-Wl,-soname,{name}", "-o", library, *files, "-ldl"],
                capture_output=True,
                text=True,
                errors="replace",
            )
            if done.returncode:
                raise SetupError(
                    f"the C compiler {compiler[0]} could not build the simulated GPUs: "
                    f"{done.stderr[-2000:]}"
                )
            # Linkers, Triton's among them, look for the name without a version.
            link = Path(work, name.removesuffix(".1"))
            link.symlink_to(name)
            link.replace(folder / link.name)
            library.replace(folder / name)


def _stubs(names: list[str]) -> str:
    """Weak symbols, so that a real definition wins."""
    return "int simulated_unsupported(void);\n" + (
        "static int refuse(void) { return simulated_unsupported(); }\n"
        + "".join(f'int {name}(void) __attribute__((weak, alias("refuse")));\n' for name in names)
    )
