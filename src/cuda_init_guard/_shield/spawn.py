"""Runs the helper process, for a bounded time, and leaves nothing of it behind.

`subprocess` would not do. It waits without limit for a killed child, which a driver can hold, and
for the end of a pipe, which stays open if another thread forks at the wrong moment.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from cuda_init_guard._shield import UnansweredError

PATIENCE = 60  # Seconds. The driver of a machine with many cold GPUs takes tens of them.
_TIME_TO_DIE = 5
_HELPER = os.path.join(os.path.dirname(__file__), "helper.py")


def ask_helper(library: str, environment: Mapping[str, str]) -> str:
    """The line that the helper writes about the driver in the file `library`."""
    # In uWSGI or a frozen application, it is the program itself.
    if not os.path.basename(sys.executable or "").startswith("python"):
        raise UnansweredError(f"there is no Python to run the helper: {sys.executable!r} is none")
    try:
        reading, writing = os.pipe()
        try:
            try:
                pid = _start(library, writing, environment)
            finally:
                os.close(writing)
            try:
                return _read_line(reading)
            finally:
                _end(pid)
        finally:
            os.close(reading)
    except OSError as error:
        raise UnansweredError(f"the helper process could not be run: {error}") from None


def _start(library: str, pipe: int, environment: Mapping[str, str]) -> int:
    """posix_spawn copies no thread's state, and runs no fork hook."""
    reply = max(pipe, 2) + 1  # Not stdout, to which a preloaded library may write.
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)]
    # -S keeps the guard out of it.
    command = [sys.executable, "-I", "-S", _HELPER, library, str(reply), str(2 * PATIENCE)]
    actions = [(os.POSIX_SPAWN_DUP2, pipe, reply), *quiet]
    return os.posix_spawn(sys.executable, command, environment, file_actions=actions)


def _read_line(pipe: int) -> str:
    deadline, line = time.monotonic() + PATIENCE, b""
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    while not line.endswith(b"\n"):
        if not poll.poll(max(deadline - time.monotonic(), 0) * 1000):
            raise UnansweredError(f"the helper process gave no answer in {PATIENCE} s")
        if not (more := os.read(pipe, 1 << 16)):
            raise UnansweredError("the helper process died before it answered")
        line += more
    return line.decode()


def _end(pid: int) -> None:
    deadline = time.monotonic() + _TIME_TO_DIE
    # A program that ignores or handles SIGCHLD may have collected it already.
    with suppress(ChildProcessError, ProcessLookupError):
        while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
            os.kill(pid, signal.SIGKILL)
            time.sleep(0.001)
