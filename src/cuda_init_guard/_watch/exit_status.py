"""Changes the exit status from an atexit handler, where `sys.exit` has no effect."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_requested = 0


def remember_requests() -> Callable[[], None]:
    """An atexit handler cannot see the program's own status, which should win. Returns undo."""
    original = sys.exit

    def request_exit(status: Any = None, /) -> Any:
        global _requested
        _requested = status % 256 if isinstance(status, int) else 0
        original(status)

    def undo() -> None:
        if sys.exit is request_exit:
            sys.exit = original

    request_exit.__name__ = request_exit.__qualname__ = "exit"
    request_exit.__module__, request_exit.__doc__ = "sys", original.__doc__
    sys.exit = request_exit
    return undo


def force(status: int) -> None:
    """Lets Python shut down as usual, flushing its files, and then exits with `status`."""
    status = _requested or status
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
