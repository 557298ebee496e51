"""The plain records that the journal stores and that reports are made from."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuda_init_guard._frames import MAIN_MODULES
from cuda_init_guard._rules import Change
from cuda_init_guard._settings import RULES


class Site(NamedTuple):
    """A place in code. `line` is 0 where only the file is known."""

    file: str
    line: int
    function: str
    module: str
    distribution: str | None = None
    version: str | None = None
    source: str = ""
    path: str = ""  # The short form of `file`, for people.
    origin: str = ""

    @property
    def owner(self) -> str:
        """The module's name, or a script's file name, since every script is `__main__`."""
        is_script = self.module in MAIN_MODULES and self.file.endswith(".py")
        return os.path.basename(self.file) if is_script else self.module

    @property
    def location(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path

    @classmethod
    def from_record(cls, record: list[Any]) -> Site:
        file, line, function, module, distribution, version, *rest = record
        named = [None if text is None else str(text) for text in (distribution, version)]
        place = str(file), int(line), str(function), str(module)
        return cls(*place, named[0], named[1], *map(str, rest[:3]))


class Process(NamedTuple):
    host: str
    pid: int
    rank: int | None


@dataclass(repr=False)
class Finding:
    """One rule broken at one line. docs/reference.md describes the public fields."""

    rule: str
    level: str
    call: str
    effects: list[str]
    first: bool
    culprit: Site
    entry: Site | None = None
    trigger: Site | None = None
    use: Site | None = None
    chain: list[Site] = field(default_factory=list)
    stack: list[Site] = field(default_factory=list)
    trigger_stack: list[Site] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    detail: str = ""  # When an early touch was made, or what a failed import raised.
    torch: str | None = None
    count: int = 1
    processes: list[Process] = field(default_factory=list)
    fingerprint: str = ""
    accepted_by: str | None = None  # "allowed()", "allow" or "baseline".
    reason: str | None = None
    fails: bool = False

    @property
    def allowed(self) -> bool:
        return self.accepted_by is not None

    def __repr__(self) -> str:
        return f"<Finding {self.rule} at {self.culprit.location}>"

    def to_record(self) -> dict[str, Any]:
        """What the process saw. Policy is left out: the reader applies its own."""
        in_code = self.accepted_by == "allowed()"
        names = ("rule", "level", "call", "effects", "first", "changes", "detail", "torch")
        record = {name: getattr(self, name) for name in (*names, *_SITES, *_SITE_LISTS)}
        return record | {"reason": self.reason if in_code else None}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Finding:
        if record["rule"] not in RULES or record["level"] not in ("error", "warning"):
            raise ValueError("unknown rule or level")
        reason = record["reason"]
        finding = cls(
            rule=record["rule"],
            level=record["level"],
            call=str(record["call"]),
            effects=[str(effect) for effect in record["effects"]],
            first=bool(record["first"]),
            culprit=Site.from_record(record["culprit"]),
            changes=[(str(name), old, new) for name, old, new in record["changes"]],
            detail=str(record["detail"]),
            torch=record["torch"] and str(record["torch"]),
            accepted_by=None if reason is None else "allowed()",
            reason=reason and str(reason),
        )
        for name in _SITES:
            setattr(finding, name, Site.from_record(record[name]) if record[name] else None)
        for name in _SITE_LISTS:
            setattr(finding, name, [Site.from_record(site) for site in record[name]])
        return finding


_SITES = ("culprit", "entry", "trigger", "use")
_SITE_LISTS = ("chain", "stack", "trigger_stack")


class Remedy(NamedTuple):
    action: str
    result: str
    errors_left: int | None


@dataclass
class Report:
    conditions: dict[str, Any]
    findings: list[Finding]
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # Notes that forbid calling the run clean.
    unchecked: bool = False  # A gap so wide that it outranks the findings.
    unused: list[str] = field(default_factory=list)  # Policy entries that matched nothing.
    remedies: list[Remedy] = field(default_factory=list)
    reproducer: str = ""

    @property
    def failing(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fails]

    @property
    def status(self) -> int:
        if self.failing and not self.unchecked:
            return 1
        return 2 if self.gaps else 0
