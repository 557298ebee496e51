"""Says how far a check has come: in place on a terminal, and in a few plain lines in a log."""

import time
from collections.abc import Callable
from typing import TextIO

from cuda_init_guard._report.text import printable

_FIRST_PAUSE, _LONGEST_PAUSE = 15.0, 120.0  # Seconds between the lines of a log.
_ERASE = "\r\x1b[K"


class Progress:
    """A short check leaves nothing in a log."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream, self._clock, self._start = stream, clock, clock()
        self._on_terminal = stream.isatty()
        self._due = _FIRST_PAUSE
        self._shown: tuple[int, int, str] | None = None

    def show(self, done: int, total: int, module: str) -> None:
        state, seconds = (done, total, module), self._clock() - self._start
        name = printable(module)[:60]
        if self._on_terminal:
            if total > 1 and state != self._shown:
                self._shown = state
                self._write(f"{_ERASE}checked {done}/{total} {name}{_ERASE * (done == total)}")
        elif seconds >= self._due and done < total:
            self._due = seconds + min(seconds, _LONGEST_PAUSE)
            where = f", now at {name}" if name else ""
            self._write(f"cuda-init-guard: checked {done}/{total} in {seconds:.0f} s{where}\n")

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()
