"""Which `forbid()` or `allowed()` block the running code is in."""

from __future__ import annotations

import sys
from _thread import get_ident
from contextvars import ContextVar


class Scope:
    """`reason` is None for forbid()."""

    def __init__(self, reason: str | None) -> None:
        self.reason = reason
        self.error: Exception | None = None
        self.older_threads = set(sys._current_frames())


_entered: ContextVar[tuple[Scope, ...]] = ContextVar("cuda_init_guard", default=())


class Scopes:
    """A block covers its own thread or task, and threads that start while it lasts."""

    def __init__(self) -> None:
        self.active: list[Scope] = []

    def enter(self, reason: str | None) -> Scope:
        scope = Scope(reason)
        self.active.append(scope)
        _entered.set((*_entered.get(), scope))
        return scope

    def leave(self, scope: Scope) -> None:
        self.active.remove(scope)
        _entered.set(tuple(other for other in _entered.get() if other is not scope))

    @property
    def forbidding(self) -> bool:
        return any(scope.reason is None for scope in self.active)

    def current(self) -> Scope | None:
        if not self.active:
            return None
        own = [scope for scope in _entered.get() if scope in self.active]
        covering = own or [s for s in self.active if get_ident() not in s.older_threads]
        return covering[-1] if covering else None
