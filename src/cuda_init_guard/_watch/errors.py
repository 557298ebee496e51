"""Sees the exceptions that a process reports: workers catch theirs, and send the text home."""

import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any


def watch_reports(seen: Callable[[BaseException], None]) -> Callable[[], None]:
    """Whoever prints or formats a traceback builds one of these. Returns undo."""
    owner: Any = traceback.TracebackException
    original = owner.__init__

    @wraps(original)
    def describing(self: Any, exc_type: Any, exc_value: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(exc_value, BaseException):
            seen(exc_value)
        original(self, exc_type, exc_value, *args, **kwargs)

    def undo() -> None:
        if owner.__init__ is describing:
            owner.__init__ = original

    owner.__init__ = describing
    return undo
