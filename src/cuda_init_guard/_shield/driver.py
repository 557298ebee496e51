"""What the driver would show this process now. It is asked once for each device list."""

import ctypes
import os
import sys
from _thread import LockType, allocate_lock
from ast import literal_eval
from typing import Any, NamedTuple

from cuda_init_guard._runtimes import CUDA_VARIABLES
from cuda_init_guard._shield import UnansweredError
from cuda_init_guard._shield.spawn import ask_helper

Gpu = dict[str, Any]  # By torch's names for the properties.
DeviceList = tuple[str | None, ...]  # The values of CUDA_VARIABLES.

_replies: dict[DeviceList, list[Gpu] | str] = {}  # The GPUs, or why they are not known.
_locks: dict[int, LockType] = {}  # By process: a fork may copy a lock that is held.


class Driver(NamedTuple):
    """The driver's library, loaded and not started."""

    file: str
    cuda_major: int  # The newest CUDA that it runs.

    def gpus(self) -> list[Gpu]:
        listed = _device_list()
        if listed[0] == "":
            return []
        with _locks.setdefault(os.getpid(), allocate_lock()):  # Nothing is imported under it.
            if listed not in _replies:
                _replies[listed] = self._ask(listed)
        if isinstance(reply := _replies[listed], str):
            raise UnansweredError(reply)
        return reply

    def _ask(self, listed: DeviceList) -> list[Gpu] | str:
        # Another thread may change the list meanwhile, so the helper is given this one.
        merged = os.environ.copy() | dict(zip(CUDA_VARIABLES, listed, strict=True))
        environment = {name: value for name, value in merged.items() if value is not None}
        try:
            reply: list[Gpu] | str = literal_eval(ask_helper(self.file, environment))
        except UnansweredError as error:
            return str(error)
        return f"in the helper process, {reply}" if isinstance(reply, str) else reply


def find_driver() -> Driver | None:
    """Loaded here, since a changed LD_LIBRARY_PATH could lead the helper to another one."""
    if not sys.platform.startswith("linux"):
        raise UnansweredError("the shield asks the driver on Linux only")
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, info = ctypes.c_int(), (ctypes.c_char_p * 4)()  # A Dl_info starts with the file.
    library.cuDriverGetVersion(ctypes.byref(version))
    ctypes.CDLL(None).dladdr(library.cuDriverGetVersion, info)
    return Driver(os.fsdecode(info[0] or b""), version.value // 1000)


def _device_list() -> DeviceList:
    """As the driver reads it: os.putenv and C code go round os.environ."""
    getenv = ctypes.PyDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    values = [getenv(name.encode()) for name in CUDA_VARIABLES]
    return tuple(None if value is None else os.fsdecode(value) for value in values)
