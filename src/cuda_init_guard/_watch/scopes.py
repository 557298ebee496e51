"""Which `allowed()`, `forbid()` or `shield()` block the running code is in."""

from __future__ import annotations

import sys
from _thread import get_ident
from contextvars import ContextVar

ALLOWED, FORBID, SHIELD = "allowed", "forbid", "shield"


class Scope:
    """One block, while it lasts."""

    def __init__(self, kind: str, reason: str) -> None:
        self.kind, self.reason = kind, reason
        self.error: Exception | None = None
        self.older_threads = set(sys._current_frames())


_entered: ContextVar[tuple[Scope, ...]] = ContextVar("cuda_init_guard", default=())


class Scopes:
    """A block covers its own thread or task, and threads that start while it lasts."""

    def __init__(self) -> None:
        self.active: list[Scope] = []

    def enter(self, kind: str, reason: str) -> Scope:
        scope = Scope(kind, reason)
        self.active.append(scope)
        _entered.set((*_entered.get(), scope))
        return scope

    def leave(self, scope: Scope) -> None:
        self.active.remove(scope)
        _entered.set(tuple(other for other in _entered.get() if other is not scope))

    def has(self, kind: str) -> bool:
        """In any thread."""
        return any(scope.kind == kind for scope in self.active)

    def current(self, kinds: tuple[str, ...] = (ALLOWED, FORBID)) -> Scope | None:
        """The innermost block of these kinds around the running code."""
        if not (active := [scope for scope in self.active if scope.kind in kinds]):
            return None
        own = [scope for scope in _entered.get() if scope in active]
        covering = own or [scope for scope in active if get_ident() not in scope.older_threads]
        return covering[-1] if covering else None
