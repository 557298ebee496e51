"""What the journal says of a process beside its findings: its conditions, notes and gaps."""

import os
import sys
from typing import Any

from cuda_init_guard._journal import FULL
from cuda_init_guard._process.armed import Armed
from cuda_init_guard._system.streams import say

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")


def rank() -> int | None:
    ranks = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(rank) for rank in ranks if rank.isdecimal()), None)


class Logbook:
    """Journals each remark once, and the conditions whenever they have changed."""

    def __init__(self, armed: Armed) -> None:
        self._armed = armed
        self.conditions: dict[str, Any] = {}
        self._remarks: dict[str, str] = {}  # Text -> "note" or "gap".
        self._journalled: object = None

    @property
    def has_gap(self) -> bool:
        return "gap" in self._remarks.values()

    @property
    def needs_report(self) -> bool:
        waiting = ":" in self._armed.settings.until and not self.conditions.get("reached")
        return bool(self._remarks or waiting)

    def learn(self, **conditions: Any) -> None:
        self.conditions |= conditions
        self.flush()

    def note(self, text: str) -> None:
        self._remark("note", text)

    def gap(self, text: str) -> None:
        """A note that forbids calling the run clean."""
        if self._remark("gap", text) and self._armed.run.printing == FULL:
            say(f"cuda-init-guard: {text}\n")

    def _remark(self, kind: str, text: str) -> bool:
        if is_new := text not in self._remarks:
            self._remarks[text] = kind
            self._armed.journal.append(**{kind: text})
        return is_new

    def forked(self) -> None:
        self._remarks = {}
        self._journalled = self._current()

    def flush(self, *, always: bool = False) -> None:
        """A process with nothing to say creates no file, unless somebody wants a report."""
        settings = self._armed.settings
        wanted = always or settings.journal or settings.output or ":" in settings.until
        if wanted and (current := self._current()) != self._journalled:
            self._journalled = current
            self._armed.journal.append(conditions=current)

    def replay(self) -> None:
        self._journalled = None
        for text, kind in self._remarks.items():
            self._armed.journal.append(**{kind: text})

    def _current(self) -> dict[str, Any]:
        python, until = sys.version.split()[0], self._armed.settings.until
        return self.conditions | {"rank": rank(), "python": python, "until": until}
