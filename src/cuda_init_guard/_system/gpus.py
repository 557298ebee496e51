"""Lists GPUs and starts no CUDA here: through NVML, or through the driver in a helper process."""

import ctypes
import os
import select
import sys
import time
from _thread import RLock
from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

PATIENCE = 60  # Seconds. The driver of a machine with many cold GPUs takes tens of them.
_TIME_TO_END = 5
_SIGKILL = 9
_HELPER = os.path.join(os.path.dirname(__file__), "gpus_helper.py")
_replies: "dict[tuple[object, ...], list[Gpu] | str]" = {}  # The GPUs, or why they are not known.
# By process, since a fork may copy a lock that is held. A signal handler or a greenlet may ask
# while its own thread holds one.
_locks: dict[int, RLock] = {}


class Gpu(NamedTuple):
    """One GPU, as NVML or the driver describes it."""

    name: str
    capability: tuple[int, int]
    uuid: str  # As in a device list: "GPU-" and the digits.
    mig: bool = False  # Only NVML knows this,
    properties: Mapping[str, int] = {}  # and only the driver these.


class Driver(NamedTuple):
    """The driver's library, loaded and not started."""

    file: str
    cuda_major: int  # The newest CUDA that it runs.


class UnavailableError(Exception):
    """A library answered with an error, or could not be asked."""


class MissingError(UnavailableError):
    """A library is not installed."""


def _load(*names: str) -> ctypes.CDLL:
    name = names[sys.platform == "win32"]
    try:
        return ctypes.CDLL(name)
    except OSError:
        raise MissingError(f"{name} was not found") from None


def _call(library: ctypes.CDLL, function: str, *args: object) -> None:
    try:
        status = getattr(library, function)(*args)
    except AttributeError:
        raise UnavailableError(f"there is no {function}") from None
    if status:
        raise UnavailableError(f"{function} gave error {status}")


def nvml_gpus() -> list[Gpu]:
    """Every GPU on the machine, in bus order."""
    nvml = _load("libnvidia-ml.so.1", "nvml.dll")
    _call(nvml, "nvmlInit_v2")
    try:
        count = ctypes.c_uint()
        _call(nvml, "nvmlDeviceGetCount_v2", ctypes.byref(count))
        return [_nvml_gpu(nvml, index) for index in range(count.value)]
    finally:
        nvml.nvmlShutdown()


def _nvml_gpu(nvml: ctypes.CDLL, index: int) -> Gpu:
    handle = ctypes.c_void_p()
    name, uuid = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96)
    major, minor, mig, pending = (ctypes.c_int() for _ in range(4))
    _call(nvml, "nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(handle))
    _call(nvml, "nvmlDeviceGetName", handle, name, 96)
    _call(nvml, "nvmlDeviceGetUUID", handle, uuid, 96)
    _call(nvml, "nvmlDeviceGetCudaComputeCapability", handle, *map(ctypes.byref, (major, minor)))
    if hasattr(nvml, "nvmlDeviceGetMigMode"):  # A GPU without MIG gives an error, and stays 0.
        nvml.nvmlDeviceGetMigMode(handle, ctypes.byref(mig), ctypes.byref(pending))
    return Gpu(_text(name), (major.value, minor.value), _text(uuid), mig.value == 1)


def driver_release() -> str:
    """Such as "570.86.15"; "" where NVML cannot say."""
    release = ctypes.create_string_buffer(96)
    with suppress(UnavailableError):
        _call(nvml := _load("libnvidia-ml.so.1", "nvml.dll"), "nvmlInit_v2")
        _call(nvml, "nvmlSystemGetDriverVersion", release, 96)
    return _text(release)


def _text(buffer: Any) -> str:
    return str(buffer.value.decode(errors="replace"))


def find_driver() -> Driver:
    """Loaded here, since a changed LD_LIBRARY_PATH could lead the helper to another one."""
    library, version = _load("libcuda.so.1", "nvcuda.dll"), ctypes.c_int()
    _call(library, "cuDriverGetVersion", ctypes.byref(version))
    info = (ctypes.c_char_p * 4)(library._name.encode())  # A Dl_info starts with the file.
    if sys.platform != "win32":
        ctypes.CDLL(None).dladdr(library.cuDriverGetVersion, info)
    return Driver(os.fsdecode(info[0] or b""), version.value // 1000)


def visible_gpus(tritons_file: str = "") -> list[Gpu]:
    """What the driver would show this process now. It is asked once for each device list."""
    getenv = ctypes.PyDLL(None).getenv  # As the driver reads it: C code goes round os.environ.
    getenv.restype = ctypes.c_char_p
    listed = {name: getenv(name.encode()) for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")}
    if listed["CUDA_VISIBLE_DEVICES"] == b"":
        return []
    with _locks.setdefault(os.getpid(), RLock()):
        if (key := (*listed.values(), tritons_file)) not in _replies:
            # Another thread may change the list meanwhile, so the helper is given this one.
            merged = os.environ.copy() | listed
            environment = {name: os.fsdecode(v) for name, v in merged.items() if v is not None}
            try:
                _replies.setdefault(key, driver_gpus(environment, tritons_file))
            except UnavailableError as error:
                _replies.setdefault(key, str(error))
    if isinstance(reply := _replies[key], str):
        raise UnavailableError(reply)
    return reply


def driver_gpus(environment: Mapping[str, str] = os.environ, tritons_file: str = "") -> list[Gpu]:
    """The GPUs that the driver shows under `environment`. It starts in the helper, not here.

    With the file of Triton's compiled module, their `properties` are the ones that it gives.
    """

    # -S keeps the guard out of the helper.
    command = [sys.executable, "-I", "-S", _HELPER, find_driver().file, tritons_file]
    command.append(str(2 * PATIENCE))
    # In uWSGI or a frozen application, the executable is the program itself.
    if not os.path.basename(sys.executable or "").lower().startswith("python"):
        raise UnavailableError(f"there is no Python to run the helper: {sys.executable!r} is none")
    try:
        line = (_ask if hasattr(os, "posix_spawn") else _ask_on_windows)(command, environment)
    except OSError as error:
        if error.errno is None:  # A signal handler's TimeoutError, which is the program's.
            raise
        raise UnavailableError(f"the helper process could not be run: {error}") from None
    if not line.endswith(b"\n"):
        raise UnavailableError("the helper process died before it answered")
    if isinstance(reply := literal_eval(line.decode()), str):
        raise UnavailableError(f"in the helper process, {reply}")
    return [Gpu(*fields) for fields in reply]


def _ask(command: list[str], environment: Mapping[str, str]) -> bytes:
    """Runs the helper for a bounded time, and leaves nothing of it behind.

    `subprocess` would not do. It waits without limit for a killed child, which a driver can hold,
    and for the end of a pipe, which stays open if another thread forks at the wrong moment.
    """
    reading, writing = os.pipe()
    reply = max(writing, 2) + 1  # Not stdout, to which a preloaded library may write.
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)]
    actions = [(os.POSIX_SPAWN_DUP2, writing, reply), *quiet]
    pid, line = 0, b""
    try:
        try:  # posix_spawn copies no thread's state, and runs no fork hook.
            arguments = [*command, str(reply)]
            pid = os.posix_spawn(command[0], arguments, environment, file_actions=actions)
        finally:
            os.close(writing)
        line = _read_line(reading)
    finally:
        os.close(reading)
        # A program that ignores or handles SIGCHLD may have collected the helper already.
        with suppress(ChildProcessError, ProcessLookupError):
            if pid and not _ends(pid, _TIME_TO_END if line else 0):
                os.kill(pid, _SIGKILL)
                _ends(pid, _TIME_TO_END)
    return line


def _read_line(pipe: int) -> bytes:
    deadline, line, more = time.monotonic() + PATIENCE, b"", b"."
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    while more and not line.endswith(b"\n"):
        if not poll.poll(max(deadline - time.monotonic(), 0) * 1000):
            raise UnavailableError(f"the helper process gave no answer in {PATIENCE} s")
        line += (more := os.read(pipe, 1 << 16))
    return line


def _ends(pid: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (ended := os.waitpid(pid, os.WNOHANG)[0]) and time.monotonic() < deadline:
        time.sleep(0.001)
    return bool(ended)


def _ask_on_windows(command: list[str], environment: Mapping[str, str]) -> bytes:
    from subprocess import DEVNULL, TimeoutExpired, run

    try:
        arguments, quiet = [*command, "1"], {"stdin": DEVNULL, "capture_output": True}
        return bytes(run(arguments, env=environment, timeout=PATIENCE, **quiet).stdout)  # type: ignore[call-overload]
    except TimeoutExpired:
        raise UnavailableError(f"the helper process gave no answer in {PATIENCE} s") from None
