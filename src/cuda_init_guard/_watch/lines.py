"""Probes the driver after each line of a few files, to name the line that started it."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from cuda_init_guard._system.frames import Stack, capture

Probe = Callable[[Callable[[], Stack]], None]


def trace(files: frozenset[str], probe: Probe) -> None:
    def entered(frame: FrameType, _event: str, _argument: object) -> Any:
        if frame.f_code.co_filename not in files:
            return None
        caller = frame.f_back
        if caller and caller.f_code.co_filename in files:
            probe(lambda: capture(caller))
        last_line = frame.f_lineno

        def blamed() -> Stack:
            *outer, inner = capture(frame)
            return [*outer, inner._replace(line=last_line)]

        def stepped(frame: FrameType, _event: str, _argument: object) -> Any:
            nonlocal last_line
            probe(blamed)
            last_line = frame.f_lineno
            return stepped

        return stepped

    threading.settrace(entered)
    sys.settrace(entered)
