"""Follows writes to the variables that choose devices."""

from __future__ import annotations

import os

from cuda_init_guard._frames import capture
from cuda_init_guard._rules import CUDA_VARIABLES, ROCM_VARIABLES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from cuda_init_guard._frames import Stack
    from cuda_init_guard._rules import Devices

_NAMES = {name.encode(): name for name in CUDA_VARIABLES + ROCM_VARIABLES}
_REMEMBERED_WRITES = 256


class EnvironmentWatch:
    """`os.environ` writes through `os.putenv` and `os.unsetenv`, so these two see everything.

    An audit hook would too, but it can never be removed and slows the whole interpreter.
    """

    def __init__(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        # Replaced, never changed in place: touches keep the one that they saw.
        self.values: Devices = {name: os.environ.get(name) for name in _NAMES.values()}
        self.writes: dict[tuple[str, str | None], Stack] = {}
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
            name = _NAMES.get(os.fsencode(key)) if self._wrappers else None
            value = os.fsdecode(new[0]) if name and new else None
            if not name or value == self.values[name]:
                original(key, *new)
                return
            self._before()
            original(key, *new)
            self._remember(name, value)
            self._after()

        write.__name__ = write.__qualname__ = original.__name__
        write.__module__, write.__doc__ = "os", original.__doc__
        write.__wrapped__ = original  # type: ignore[attr-defined]
        return write

    def _remember(self, name: str, value: str | None) -> None:
        self.values = self.values | {name: value}
        stack = capture()
        # mock.patch.dict unsets and resets every variable. That does not make it the author.
        restoring = any(frame[2] == "_unpatch_dict" for frame in stack)
        if not (restoring and (name, value) in self.writes):
            if len(self.writes) >= _REMEMBERED_WRITES:
                self.writes.clear()
            self.writes[name, value] = stack
