"""Calls that only POSIX or Linux has. Elsewhere each refuses, or does what it can."""

import os
import sys

from cuda_init_guard._base import SetupError

# Names the runs that a process belongs to. Unlike a process group, it survives setsid().
TREE_VARIABLE = "_CUDA_INIT_GUARD_TREE"
_PR_SET_PDEATHSIG = 1
_SIGKILL, _SIGTERM = 9, 15


def _is_posix() -> bool:
    return sys.platform != "win32"


def _is_linux() -> bool:
    return sys.platform.startswith("linux")


def require_posix(what: str) -> None:
    if not _is_posix():
        raise SetupError(f"{what} does not work on Windows; use WSL, or set CUDA_INIT_GUARD")


def can_fork_safely() -> bool:
    """On macOS, the system libraries that torch loads do not survive a fork."""
    return _is_linux()


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can change the file. Windows keeps temporary folders private."""
    return not _is_posix() or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def kill_group(pid: int) -> None:
    _signal(-pid, _SIGKILL)


def _signal(pid: int, number: int) -> bool:
    """False if there is no such process."""
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def is_alive(pid: int) -> bool:
    # On Windows, signal 0 would end the process.
    return _is_posix() and _signal(pid, 0) and _read(pid, "stat").rpartition(b") ")[2][:1] != b"Z"


def wait_for(pids: "list[int] | set[int]", seconds: float) -> list[int]:
    """Returns those that have not ended in time."""
    import time

    deadline = time.monotonic() + seconds
    while (left := list(filter(is_alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return left


def die_with_parent() -> None:
    """Has the kernel end this process when the thread that started it ends."""
    if _is_linux():
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def command_of(pid: int) -> str:
    return os.fsdecode(_read(pid, "cmdline")).replace("\0", " ").strip()


def survivors(run_name: str) -> list[int]:
    """The live processes that were started under that run."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()] if _is_linux() else []
    prefix, name = f"{TREE_VARIABLE}=".encode(), run_name.encode()
    return [
        pid
        for pid in pids
        if any(v.startswith(prefix) and name in v for v in _read(pid, "environ").split(b"\0"))
    ]


def end_survivors(run_name: str, patience: float = 0) -> None:
    """Asks first, where there is `patience`. One may start another meanwhile, so this repeats."""
    for number, seconds in [(_SIGTERM, patience)] * bool(patience) + [(_SIGKILL, 1)] * 5:
        if not (pids := survivors(run_name)):
            return
        wait_for([pid for pid in pids if _signal(pid, number)], seconds)
