"""Compiles the stand-in libraries into the user's cache, and makes processes load them."""

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from cuda_init_guard._base import SetupError
from cuda_init_guard._system.machine import GPUS_VARIABLE

_SOURCES = Path(__file__).with_name("c")
# Library -> its files. A .names file lists what it exports although it does not support it:
# extensions link to those names, and would otherwise fail to load.
_LIBRARIES = {
    "libcuda.so.1": "gpus.c driver.c devices.c memory.c streams.c errors.c unsupported.c "
    "witness.c rescue.c driver.names runtime.names",
    "libnvidia-ml.so.1": "gpus.c nvml.c nvml.names",
}
_FLAGS = ("-shared", "-fPIC", "-std=gnu11", "-O1", "-pthread", "-Wl,-Bsymbolic")


def variables(gpus: str, environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ` for a new process to see `gpus`, a list of capabilities."""
    folder = _built()
    # LD_PRELOAD splits at spaces; a bare name is then found through LD_LIBRARY_PATH.
    preload = [name if " " in str(folder) else str(folder / name) for name in _LIBRARIES]
    added = {"LD_PRELOAD": preload, "LD_LIBRARY_PATH": [str(folder)]}
    return {GPUS_VARIABLE: gpus} | {
        name: ":".join(filter(None, [*paths, environ.get(name)])) for name, paths in added.items()
    }


def load() -> None:
    """Does for a running process what LD_PRELOAD does for a new one."""
    import ctypes

    folder = _built()
    try:
        for name in _LIBRARIES:
            ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise SetupError(f"cannot load the simulated GPUs: {error}") from None


def _built() -> Path:
    if not sys.platform.startswith("linux"):
        raise SetupError("simulate-gpus works on Linux only")
    from cuda_init_guard._simulate import cache

    digest = hashlib.sha256(repr((_FLAGS, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    try:
        folder = cache.folder(f"simulator-{digest.hexdigest()[:16]}")
        for name in _LIBRARIES:
            if not cache.is_intact(folder / name):
                # A library appears by an atomic rename, so concurrent builds need no lock.
                with tempfile.TemporaryDirectory(dir=folder) as work:
                    cache.seal(library := _compile(name, Path(work)))
                    library.replace(folder / name)
            # Linkers, Triton's among them, look for the name without a version.
            with contextlib.suppress(FileExistsError):
                if not (link := folder / name.removesuffix(".1")).is_symlink():
                    link.symlink_to(name)
    except OSError as error:
        raise SetupError(
            f"cannot build the simulated GPUs: {error}. Set XDG_CACHE_HOME to a writable folder."
        ) from None
    return folder


def _compiler() -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise SetupError(f"simulate-gpus cannot read CC: {error}") from None
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC={chosen[0]} was not found" if chosen else "cc, gcc and clang are not on PATH"
    raise SetupError(f"simulate-gpus needs a C compiler, and {missing}. Install one, or set CC.")


def _compile(name: str, work: Path) -> Path:
    compiler = _compiler()
    sources = [_SOURCES / source for source in _LIBRARIES[name].split()]
    stubs, library = work / "stubs.c", work / name
    stubs.write_text(_stubs(source for source in sources if source.suffix == ".names"))
    files = [stubs, *(source for source in sources if source.suffix == ".c")]
    done = subprocess.run(
        [*compiler, *_FLAGS, f"-Wl,-soname,{name}", "-o", library, *files, "-ldl"],
        env=os.environ | {"TMPDIR": str(work)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode or not library.exists():
        raise SetupError(
            f"the C compiler {compiler[0]} could not build the simulated GPUs: "
            f"{done.stderr[-2000:]}"
        )
    return library


def _stubs(lists: Iterable[Path]) -> str:
    """Weak symbols, so that a real definition wins."""
    return "int simulated_unsupported(const char *call);\n" + "".join(
        f'__attribute__((weak)) int {name}(void) {{ return simulated_unsupported("{name}"); }}\n'
        for names in lists
        for name in names.read_text().split()
    )
