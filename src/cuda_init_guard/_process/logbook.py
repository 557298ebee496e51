"""What the journal says of a process beside its findings: its conditions, notes and gaps."""

import os
import sys
from typing import Any

from cuda_init_guard._model.history import Rank
from cuda_init_guard._process.armed import Armed
from cuda_init_guard._run import FULL, QUIET
from cuda_init_guard._system.interruptions import pass_on_interruption
from cuda_init_guard._system.streams import say
from cuda_init_guard._watch import namespace_of

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def _rank_in_group() -> int | None:
    """Workers of torch.multiprocessing.spawn are given their rank as an argument."""
    names = namespace_of(sys.modules.get("torch.distributed"))
    try:
        return int(names["get_rank"]()) if names and names["is_initialized"]() else None
    except Exception as error:  # It is half loaded, or a test has mocked it.
        pass_on_interruption(error)
        return None


def rank() -> Rank | None:
    number = _number(*_RANK_VARIABLES)
    number = _rank_in_group() if number is None else number
    return None if number is None else Rank(number, _number("LOCAL_RANK"))


class Logbook:
    """Journals each remark once, and the conditions whenever they have changed."""

    def __init__(self, armed: Armed) -> None:
        self._armed = armed
        self.conditions: dict[str, Any] = {}
        self._remarks: dict[str, str] = {}  # Text -> its kind of record.
        self._journalled: object = None
        self._rank: Rank | None = None

    @property
    def has_gap(self) -> bool:
        return "gap" in self._remarks.values()

    @property
    def needs_report(self) -> bool:
        waiting = ":" in self._armed.settings.until and not self.conditions.get("reached")
        return bool(self._remarks or waiting)

    @property
    def rank(self) -> int | None:
        """It is kept, since a process leaves its group before it ends."""
        self._rank = rank() or self._rank
        return self._rank.number if self._rank else None

    def learn(self, **conditions: Any) -> None:
        self.conditions |= conditions
        self.flush()

    def note(self, text: str) -> None:
        self._remark("note", text)

    def gap(self, text: str) -> None:
        """A note that forbids calling the run clean."""
        if self._remark("gap", text) and self._armed.run.printing == FULL:
            say(f"cuda-init-guard: {text}\n")

    def warn(self, text: str) -> None:
        """A note that is printed at once."""
        if self._remark("note", text) and self._armed.run.printing != QUIET:
            from cuda_init_guard._report.text import printable

            say(f"cuda-init-guard: warning: {printable(text)}\n")

    def limit(self, call: str) -> None:
        """A gap if the program then fails, and else a note."""
        self._remark("limit", f"The simulated GPUs do not support {call}.")

    def _remark(self, kind: str, text: str) -> bool:
        if is_new := text not in self._remarks:
            self._remarks[text] = kind
            if not self._armed.temporary:
                self._armed.journal.append(**{kind: text})
        return is_new

    def forked(self) -> None:
        self._remarks = {}
        self.conditions.pop("cards", None)
        self._journalled = None
        if self._armed.keeps_evidence:
            self.flush()

    def flush(self, *, always: bool = False) -> None:
        """A process with nothing to say creates no file, unless somebody wants a report."""
        settings = self._armed.settings
        is_read = self._armed.keeps_evidence and not self._armed.run.started_here
        wanted = always or is_read or settings.journal or settings.output or ":" in settings.until
        if wanted and (current := self._current()) != self._journalled:
            self._journalled = current
            self._armed.journal.append(conditions=current)

    def _current(self) -> dict[str, Any]:
        python, until = sys.version.split()[0], self._armed.settings.until
        return self.conditions | {"rank": self.rank, "python": python, "until": until}
