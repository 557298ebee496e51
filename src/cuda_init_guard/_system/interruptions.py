"""Keeps the program's signal handlers, and what they raise, apart from the guard's own work."""

import _signal  # type: ignore[import-not-found, unused-ignore]
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_signals: "Any" = _signal  # `signal` itself would import `enum`.


def pass_on_interruption(error: BaseException) -> None:
    """Raises `error` again if a signal handler raised it. A TimeoutError is an OSError, too."""
    handlers = [getattr(handler, "__code__", None) for handler in _handlers().values()]
    trace = error.__traceback__
    while trace and (trace := trace.tb_next):
        frame = trace.tb_frame
        if frame.f_code in handlers or _was_given_its_caller(frame):
            raise error


def _was_given_its_caller(frame: "FrameType") -> bool:
    """A handler is passed a signal's number, and the frame that it interrupts."""
    values = [v for x in frame.f_locals.values() for v in (x if type(x) is tuple else (x,))]
    pairs = zip(values, values[1:], strict=False)  # noqa: RUF007
    return any(type(one) is int and other is frame.f_back is not None for one, other in pairs)


def _handlers() -> "dict[int, Any]":
    handlers = {number: _signals.getsignal(number) for number in range(1, _signals.NSIG)}
    return {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) and handler is not _signals.default_int_handler
    }


class HandlersPostponed:
    """For slow work that imports and reads files: library code there swallows any OSError."""

    def __enter__(self) -> None:
        self._arrived: dict[int, FrameType | None] = {}
        self._handlers = {}
        try:
            for number, handler in _handlers().items():
                self._handlers[number] = handler
                _swap(number, self._arrived.__setitem__)
        except BaseException as error:  # Not the main thread, which alone runs handlers.
            if type(error) is ValueError:
                self._handlers.popitem()
            else:
                self.__exit__()
                raise

    def __exit__(self, *_error: object) -> None:
        handlers = self._handlers
        try:
            for number, handler in handlers.items():
                _swap(number, handler)
        except BaseException:  # One that is back has raised; the others must come back too.
            for number, handler in handlers.items():
                _swap(number, handler)
            raise
        for number, frame in self._arrived.items():
            handlers[number](number, frame)


def _swap(number: int, handler: object) -> None:
    """Changes Python's handler, and keeps what the kernel knows: a C library may have its own."""
    ctypes = sys.modules.get("ctypes")
    if sys.platform == "win32" or not hasattr(ctypes, "pythonapi"):
        _signals.signal(number, handler)
        return
    assert ctypes
    sigaction, saved = ctypes.pythonapi["sigaction"], ctypes.create_string_buffer(512)
    sigaction(number, None, saved)
    try:
        _signals.signal(number, handler)
    finally:
        sigaction(number, saved, None)
