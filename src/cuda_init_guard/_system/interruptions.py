"""Tells the program's signal handlers, and what they raise, from the guard's own work.

The guard never changes a handler. So wherever it catches an error, it asks whose that is.
"""

import _signal  # type: ignore[import-not-found, unused-ignore]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_signals: "Any" = _signal  # `signal` itself would import `enum`.


def pass_on_interruption(error: BaseException) -> None:
    """Raises `error` again if a signal handler raised it. A TimeoutError is an OSError, too."""
    trace = error.__traceback__
    while trace and (trace := trace.tb_next):
        if is_handler(trace.tb_frame):
            raise error


def is_handler(frame: "FrameType") -> bool:
    handlers = map(_signals.getsignal, range(1, _signals.NSIG))
    if any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers):
        return True
    # Any other kind of handler is passed a signal's number, and the frame that it interrupts.
    values = [v for x in frame.f_locals.values() for v in (x if type(x) is tuple else (x,))]
    pairs = zip(values, values[1:], strict=False)  # noqa: RUF007
    return any(type(one) is int and other is frame.f_back is not None for one, other in pairs)
