"""Copies of a process that has one Python thread. Linux only.

Python is not told of them, so no `os.register_at_fork` hook runs: the copy goes on as the original
would have. PyDLL keeps the GIL, which leaves the interpreter whole on both sides.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress

Fork = Callable[[], int]


def plain_fork() -> Fork:
    """Native libraries are told, so torch and the driver refuse a copy of a touched process."""
    return ctypes.PyDLL(None).fork


def silent_fork() -> Fork | None:
    """Nobody is told. None before glibc 2.34."""
    # OpenBLAS takes its threads down for a fork, and would wait for them in a copy that has none.
    holds_in_copy(plain_fork(), lambda: True)
    return getattr(ctypes.PyDLL(None), "_Fork", None)


def holds_in_copy(fork: Fork, test: Callable[[], bool]) -> bool:
    """Runs `test` in a copy that ends at once."""
    if (pid := fork()) == 0:
        status = 1
        try:
            status = int(not test())
        finally:
            ctypes.PyDLL(None)._exit(status)
    with suppress(ChildProcessError):  # SIGCHLD may be ignored.
        return pid > 0 and os.waitpid(pid, 0)[1] == 0
    return False


def reap(pids: list[int]) -> list[int]:
    """Returns those that still run."""
    running = []
    for pid in pids:
        with suppress(ChildProcessError):
            running += [] if os.waitpid(pid, os.WNOHANG)[0] else [pid]
    return running


def detach(output: str) -> None:
    """Makes this process the leader of a new group, with its own file for all that it prints."""
    os.setsid()
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT, 0o600)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    if descriptor > 2:
        os.close(descriptor)


def open_pipe(path: str) -> int:
    """A named pipe that takes writes before its reader has come."""
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR)
