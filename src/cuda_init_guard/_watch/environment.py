"""Follows writes to some environment variables."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class EnvironmentWatch:
    """`os.environ` writes through `os.putenv` and `os.unsetenv`, so these two see everything.

    An audit hook would too, but it can never be removed and slows the whole interpreter.
    """

    def __init__(
        self,
        names: tuple[str, ...],
        before: Callable[[], None],
        after: Callable[[str, str | None], None],
    ) -> None:
        self.values = {name: os.environ.get(name) for name in names}
        self._names = {name.encode(): name for name in names}
        self._before, self._after = before, after
        self._wrappers: dict[str, Any] = {}

    def install(self) -> None:
        for name in ("putenv", "unsetenv"):
            self._wrappers[name] = self._wrap(getattr(os, name))
            setattr(os, name, self._wrappers[name])

    def remove(self) -> None:
        while self._wrappers:
            name, wrapper = self._wrappers.popitem()
            if getattr(os, name) is wrapper:
                setattr(os, name, wrapper.__wrapped__)

    def _wrap(self, original: Any) -> Any:
        def write(key: Any, /, *new: Any) -> None:
            name = self._names.get(os.fsencode(key)) if self._wrappers else None
            value = os.fsdecode(new[0]) if name and new else None
            if not name or value == self.values[name]:
                original(key, *new)
                return
            self._before()
            original(key, *new)
            self.values[name] = value
            self._after(name, value)

        write.__name__ = write.__qualname__ = original.__name__
        write.__module__, write.__doc__ = "os", original.__doc__
        write.__wrapped__ = original  # type: ignore[attr-defined]
        return write
