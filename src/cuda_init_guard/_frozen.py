"""What this process can no longer change, and which later calls suffer from it."""

from __future__ import annotations

from cuda_init_guard import _rules
from cuda_init_guard._rules import (
    CACHES_COUNT,
    CUDA_VARIABLES,
    INITIALIZES_TORCH,
    POISONS_FORK,
    STARTS_DRIVER,
    Incident,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from cuda_init_guard._frames import Stack
    from cuda_init_guard._rules import Change, Devices, Touch


class Frozen:
    def __init__(self) -> None:
        self.by: dict[str, Touch] = {}  # Effect -> the first touch that had it.
        self.variables: tuple[str, ...] = CUDA_VARIABLES
        self.bad_fork: Stack | None = None  # In a poisoned child, the parent's stack at the fork.

    def add(self, touch: Touch) -> None:
        for effect in (CACHES_COUNT, POISONS_FORK, STARTS_DRIVER):
            if effect in touch.effects:
                self.by.setdefault(effect, touch)

    def changes(self, kept: str, now: Devices) -> list[Change]:
        touch = self.by.get(kept)
        return _rules.changes(kept, touch.devices, now, self.variables) if touch else []

    def is_stale(self, now: Devices) -> bool:
        return bool(self.changes(CACHES_COUNT, now) or self.changes(STARTS_DRIVER, now))

    def fork_incident(self, use: Touch) -> list[Incident]:
        if self.bad_fork is None:
            return []
        return [Incident("fork-after-init", self.by[POISONS_FORK], trigger=self.bad_fork, use=use)]

    def consequences(
        self, use: Touch, initialized: bool, writes: Mapping[tuple[str, str | None], Stack]
    ) -> list[Incident]:
        """What is wrong with asking `use` now."""
        incidents = self.fork_incident(use) if INITIALIZES_TORCH in use.effects else []
        stale = {
            self.by[kept]: changes
            for kept in _rules.relies_on(use.effects, initialized)
            if (changes := self.changes(kept, use.devices))
        }
        for touch, changes in stale.items():
            name, _, value = changes[0]
            trigger = writes.get((name, value))
            rule = "stale-visible-devices"
            incidents.append(Incident(rule, touch, trigger=trigger, use=use, changes=changes))
        return incidents
