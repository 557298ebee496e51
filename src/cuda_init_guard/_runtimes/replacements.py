"""Looks into what a program has put in the place of a watched function, without calling it."""

import dis
import gc
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from cuda_init_guard._watch import namespace_of

_MOST_OBJECTS = 5000


def is_inert(value: Any) -> bool:
    """A mock, or a function such as `lambda: False`: neither can touch CUDA."""
    if type(value) is FunctionType:
        calls = any("CALL" in step.opname for step in dis.get_instructions(value))
        return not calls or ("mock" in vars(value) and is_inert(vars(value)["mock"]))
    return not callable(value) or any(k.__name__ == "NonCallableMock" for k in type(value).__mro__)


def within_reach(value: Any) -> Iterator[Any]:
    """What calling `value` might call in turn, nearest first."""
    return islice(_walk(value), _MOST_OBJECTS)


def _walk(start: Any) -> Iterator[Any]:
    queue: list[tuple[Any, tuple[str, ...]]] = [(start, ())]
    seen = set()
    for value, names in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if type(value) is FunctionType:
            names = value.__code__.co_names
            held = [value.__closure__, value.__defaults__, value.__kwdefaults__]
            held += [value.__globals__.get(name) for name in names]
        elif issubclass(type(value), ModuleType):
            held = [namespace_of(value).get(name) for name in names]
        else:
            held = gc.get_referents(value)[:_MOST_OBJECTS]
        queue += [(member, names) for member in held]
