"""Runs a command, and passes signals on to it. POSIX only.

As a script, `supervise.py STATUS PATH ARGV...` ends with STATUS unless the command itself fails. It
then runs without `site`, so it imports nothing from the package.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_ENDING = ("SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP")
_FORWARDED = (*_ENDING, "SIGUSR1", "SIGUSR2", "SIGWINCH", "SIGALRM")
_FROM_TERMINAL = ("SIGINT", "SIGQUIT", "SIGWINCH")


class Ending(NamedTuple):
    """How a command ended. `status` is 128 + N where signal N ended it, as in a shell."""

    pid: int
    status: int
    interrupted: bool


def supervise(command: Sequence[str], **options: Any) -> Ending:
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []
    received: set[str] = set()

    def forward(number: int, _frame: object) -> None:
        received.add(name := signal.Signals(number).name)
        if process is None:
            early.append(number)
        elif not (name in _FROM_TERMINAL and _in_foreground()):
            process.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED]
    # One that is ignored, as under nohup, stays so for the command.
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in heeded}
    try:
        process = subprocess.Popen(command, close_fds=False, **options)
        for number in early:
            process.send_signal(number)
        status = process.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return Ending(process.pid, 128 - status if status < 0 else status, bool(received & {*_ENDING}))


def _in_foreground() -> bool:
    """The terminal then signals the command itself, and a second Ctrl-C would cut its clean-up."""
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


if __name__ == "__main__":
    verdict, path, *arguments = sys.argv[1:]
    sys.exit(supervise(arguments, executable=path).status or int(verdict))
