"""Reads the exception of a failed import."""

import traceback
from typing import Any

from cuda_init_guard._system.frames import GUARD, GUARD_FOLDER, Frame, Stack, origin


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:500]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def show(error: BaseException) -> None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__package__") in (__package__, "importlib"):
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)


def missing_module(error: BaseException | None) -> str:
    """The module whose absence is the error, also where a handler has only reworded it."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, ImportError) and error.name:
            return str(error.name) if isinstance(error, ModuleNotFoundError) else ""
        # Any other error in a handler is the handler's own fault.
        error = error.__cause__ or (error.__context__ if isinstance(error, ImportError) else None)
    return ""


def causes(error: BaseException) -> list[BaseException]:
    """Lazy modules wrap what an import raises."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause.__traceback__ and cause not in chain:
        chain.append(cause)
    return chain


def stack_of(error: BaseException) -> Stack:
    lines: dict[Any, int] = {}
    for link in causes(error):
        steps = dict(traceback.walk_tb(link.__traceback__))
        catcher = next(iter(steps))
        while catcher in lines:  # The cause's frames replace those of the `raise ... from`.
            lines.popitem()
        lines |= steps
    stack = [
        Frame(f.f_code.co_filename, line, f.f_code.co_name, f.f_globals.get("__name__", ""))
        for f, line in lines.items()
    ]
    return [f for f in stack if not f.file.startswith(GUARD_FOLDER) and origin(f) != GUARD]
