"""Calls that only POSIX or Linux has. Elsewhere each refuses, or does what it can.

As a script, `platform.py OUTPUT COMMAND...` runs a command, ends every process that descends from
it, and prints its status. It ends them early when its standard input speaks or closes, so they do
not outlive even a caller that was killed. It then runs without `site` or the package.
"""

import os
import sys
import time
from collections.abc import Callable

# Names the runs that a process belongs to. Unlike a process group, it survives setsid().
TREE_VARIABLE = "_CUDA_INIT_GUARD_TREE"
CONTAINER = sys.executable, "-I", "-S", __file__
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SIGKILL, _SIGTERM = 9, 15
_MOST_ROUNDS = 20


def _is_posix() -> bool:
    return sys.platform != "win32"


def _is_linux() -> bool:
    return sys.platform.startswith("linux")


def require_posix(what: str) -> None:
    if not _is_posix():
        from cuda_init_guard._base import SetupError

        raise SetupError(f"{what} does not work on Windows; use WSL, or set CUDA_INIT_GUARD")


def can_fork_safely() -> bool:
    """On macOS, the system libraries that torch loads do not survive a fork."""
    return _is_linux()


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can change the file. Windows keeps temporary folders private."""
    return not _is_posix() or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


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
    deadline = time.monotonic() + seconds
    while (left := list(filter(is_alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return left


def die_with_parent() -> None:
    """Has the kernel end this process when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, _SIGKILL)


def _prctl(option: int, value: int) -> None:
    if _is_linux():
        import ctypes

        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def command_of(pid: int) -> str:
    return os.fsdecode(_read(pid, "cmdline")).replace("\0", " ").strip()


def _all_processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()] if _is_linux() else []


def survivors(run_name: str) -> list[int]:
    """The live processes that were started under that run."""
    prefix, name = f"{TREE_VARIABLE}=".encode(), run_name.encode()
    return [
        pid
        for pid in _all_processes()
        if any(v.startswith(prefix) and name in v for v in _read(pid, "environ").split(b"\0"))
    ]


def end(find: Callable[[], list[int]], patience: float = 0, *, wait: bool = True) -> None:
    """Ends what `find` names, and asks first where there is `patience`. -N is the group of N.

    One may start another meanwhile, or leave its children behind, so this repeats.
    """
    for number, seconds in [(_SIGTERM, patience)] * bool(patience) + [(_SIGKILL, 1)] * _MOST_ROUNDS:
        if not (pids := [pid for pid in find() if _signal(pid, number)]) or not wait:
            return
        wait_for(pids, seconds)


def end_survivors(run_name: str, patience: float = 0) -> None:
    end(lambda: survivors(run_name), patience)


def _live_children() -> list[int]:
    states = ((pid, _read(pid, "stat").rpartition(b") ")[2].split()) for pid in _all_processes())
    return [
        pid for pid, state in states if state[1:2] == [b"%d" % os.getpid()] and state[0] != b"Z"
    ]


def _contain(output: str, command: list[str]) -> int:
    import _thread
    import signal

    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans come here, whatever their session and environment.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The caller may have had it ignored.
    streams = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_OPEN, 1, output, os.O_WRONLY | os.O_CREAT, 0o600),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    child = os.posix_spawn(command[0], command, os.environ, file_actions=streams, setpgroup=0)
    _thread.start_new_thread(lambda: (os.read(0, 1), _signal(child, _SIGKILL)), ())
    while (ended := os.wait())[0] != child:
        pass
    end(lambda: [-child], wait=False)
    end(_live_children)
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    os.write(1, b"%d" % _contain(sys.argv[1], sys.argv[2:]))
    os._exit(0)
