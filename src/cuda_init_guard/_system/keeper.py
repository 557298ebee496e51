"""Runs a command, and ends every process that descends from it. POSIX only.

`keeper.py OUTPUT COMMAND...` prints the command's status once all are gone. It ends them early
when its standard input speaks or closes, so they do not outlive even a caller that was killed.
It runs without `site`, and imports nothing from the package.
"""

import _thread
import os
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36
_LINUX = sys.platform.startswith("linux")


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except OSError:
        return False
    return True


def _is_child(pid: str) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b") ")[2].split()[1]) == os.getpid()
    except (OSError, IndexError):
        return False


def _end_orphans() -> None:
    """Each one that ends leaves its own children to this process."""
    while _LINUX:
        children = [int(pid) for pid in os.listdir("/proc") if pid.isdecimal() and _is_child(pid)]
        if not (killed := list(filter(_kill, children))):
            return
        for pid in killed:
            os.waitpid(pid, 0)


def _keep(output: str, command: list[str]) -> int:
    if _LINUX:  # Orphans then come here, whatever their session and environment.
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The caller may have had it ignored.
    streams = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_OPEN, 1, output, os.O_WRONLY | os.O_CREAT, 0o600),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    child = os.posix_spawn(command[0], command, os.environ, file_actions=streams, setpgroup=0)
    _thread.start_new_thread(lambda: (os.read(0, 1), _kill(child)), ())
    while (ended := os.wait())[0] != child:
        pass
    _kill(-child)
    _end_orphans()
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    os.write(1, b"%d" % _keep(sys.argv[1], sys.argv[2:]))
    os._exit(0)
