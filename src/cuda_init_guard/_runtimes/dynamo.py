"""Keeps `torch.compile` out of the guard's own code."""

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any


def hide_from_dynamo() -> None:
    """After a graph break Dynamo would compile the guard's frames. This imports no Dynamo."""
    frames: Any = getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for code in _own_code():
            frames.set_code_exec_strategy(code, strategy)
    elif hasattr(frames, "skip_code"):
        for code in _own_code():
            frames.skip_code(code)


def _own_code() -> Iterator[CodeType]:
    for name, module in list(sys.modules.items()):
        if name.startswith("cuda_init_guard."):
            for value in list(vars(module).values()):
                members = vars(value).values() if type(value) is type else [value]
                for member in members:
                    function = member.fget if type(member) is property else member
                    if type(function) is FunctionType and function.__module__ == name:
                        yield from _nested(function.__code__)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
