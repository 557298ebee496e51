"""What a run found, as every format receives it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuda_init_guard._model.finding import Finding, Process


class Remedy(NamedTuple):
    """Something that `--suggest` tried, and how it went."""

    action: str
    result: str
    errors_left: int | None


class Lane(NamedTuple):
    """What one process did. Its `findings` are in their order, each as this process saw it."""

    process: Process
    parent: int | None  # The pid that forked or started it.
    cards: list[int]  # Those of its device list on which it holds a context.
    findings: list[Finding]


@dataclass
class Report:
    """The findings of a run, and what it could not see."""

    conditions: dict[str, Any]
    findings: list[Finding]
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # Notes that forbid calling the run clean.
    never_ran: bool = False  # The function that `until` names.
    unchecked: bool = False  # A gap so wide that it outranks the findings.
    unused: list[str] = field(default_factory=list)  # Policy entries that matched nothing.
    remedies: list[Remedy] = field(default_factory=list)
    reproducer: str = ""
    lanes: list[Lane] = field(default_factory=list)  # Only processes with a finding or a card.
    limits: list[str] = field(default_factory=list)  # The gaps that are the simulator's limits.
    cut_short: str = ""  # Such as "the command ended with status 3".
    skipped: list[str] = field(default_factory=list)  # Modules that need an `optional` one.

    @property
    def failing(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fails]

    @property
    def status(self) -> int:
        if self.failing and not self.unchecked:
            return 1
        return 2 if self.gaps else 0
