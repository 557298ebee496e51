"""Runs a function's body inside a context manager, whatever kind of function it is."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def within(context: Callable[[], AbstractContextManager[Any]], function: _Function) -> _Function:
    def plain(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with context():
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        # The context covers each step, and not the caller's code between two steps.
        steps = function(*args, **kwargs)
        resume, value = steps.send, None
        while True:
            with context():
                try:
                    item = resume(value)
                except StopIteration as end:
                    return end.value
            try:
                resume, value = steps.send, (yield item)
            except BaseException as error:
                resume, value = steps.throw, error

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        steps = function(*args, **kwargs)
        resume, value = steps.asend, None
        while True:
            with context():
                try:
                    item = await resume(value)
                except StopAsyncIteration:
                    return
            try:
                resume, value = steps.asend, (yield item)
            except BaseException as error:
                resume, value = steps.athrow, error

    kinds: dict[Callable[[object], bool], Any] = {
        inspect.iscoroutinefunction: coroutine,
        inspect.isgeneratorfunction: generator,
        inspect.isasyncgenfunction: async_generator,
    }
    wrapper = next((kind for matches, kind in kinds.items() if matches(function)), plain)
    return cast(_Function, functools.wraps(function)(wrapper))
