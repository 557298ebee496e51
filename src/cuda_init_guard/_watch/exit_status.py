"""Changes the exit status from an atexit handler, where `sys.exit` has no effect."""

import os
import sys

from cuda_init_guard._watch.hooks import Hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

# The last status given to sys.exit() on the main thread, and that thread's outermost frame.
_request: "tuple[int, FrameType] | None" = None


def remember_requests() -> "list[Callable[[], None]]":
    """An atexit handler cannot see the program's own status, which should win. Returns undo."""
    return [] if isinstance(sys.exit, Hook) else [Hook(sys, "exit", _request_exit).remove]


def _request_exit(original: "Any", status: "Any" = None, /) -> None:
    global _request
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    if frame.f_globals.get("__name__") != "threading":
        _request = status % 256 if isinstance(status, int) else 0, frame
    original(status)


def _requested() -> int:
    """0 where the program caught that exit: its outermost frame then returned, or crashed."""
    if not _request or hasattr(sys, "last_value"):
        return 0
    from opcode import opname

    status, frame = _request
    return 0 if opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN") else status


def force(status: int) -> None:
    """Lets Python shut down as usual, flushing its files, and then exits with `status`."""
    status = _requested() or status
    try:
        import ctypes

        libc = ctypes.CDLL(None)
        register, argument = libc["__cxa_atexit"], ctypes.c_void_p(status)
        if hasattr(libc, "gnu_get_libc_version"):
            # glibc lets a handler call exit() again, and still runs the remaining handlers.
            register(libc.exit, argument, None)
        else:
            register(libc["_exit"], argument, None)
            register(libc.fflush, None, None)
    except (ImportError, AttributeError, OSError, TypeError):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
