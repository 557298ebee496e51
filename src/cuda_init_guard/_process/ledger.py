"""This process's findings: one for each rule and line, each journalled as it appears."""

import os
from collections.abc import Callable
from itertools import count

from cuda_init_guard._audit import records
from cuda_init_guard._model.finding import Finding, Process
from cuda_init_guard._model.merge import Merger
from cuda_init_guard._model.touch import Acceptance, Incident, combined
from cuda_init_guard._process.armed import Armed
from cuda_init_guard._process.blame import Blame
from cuda_init_guard._process.logbook import Logbook
from cuda_init_guard._rules import absorber_of
from cuda_init_guard._system.frames import culprit_index
from cuda_init_guard._system.interruptions import HandlersPostponed
from cuda_init_guard._system.machine import host


class Entry:
    """One rule at one line, reached by one way, however often it fires."""

    def __init__(self, finding: Finding, number: int) -> None:
        self.finding = finding
        self.number = number
        self.pid = os.getpid()
        self.count = 0
        self.journalled_count = 1


class Ledger:
    """Makes a finding of an incident the first time, and from then on only counts."""

    def __init__(self, armed: Armed, logbook: Logbook, start_folder: str) -> None:
        self._armed = armed
        self._logbook = logbook
        self._start_folder = start_folder
        self.entries: dict[tuple[object, ...], Entry] = {}
        self._numbers = count()

    def _blame(self) -> Blame:
        return Blame(self._start_folder, self._armed.checked_packages)

    def build(self, incident: Incident) -> Finding:
        return self._blame().finding(incident, self._logbook.conditions.get("torch"))

    def enter(
        self, incident: Incident, accepted: Acceptance | None, tell: Callable[[Finding], None]
    ) -> Finding:
        """A new finding is journalled, and then `tell` is called with it."""
        stack = incident.touch.stack[: culprit_index(incident.touch.stack) + 1]
        way = self._blame().way(stack)
        line = stack[-1].file, stack[-1].line, way and (way.file, way.line), accepted
        key = (absorber_of(incident.rule), *line)
        if key not in self.entries:
            key = (incident.rule, *line)
        entry = self.entries.get(key)
        # A forked child repeats a finding of its parent's only by making the call itself.
        if not entry or entry.pid != os.getpid():
            with HandlersPostponed():
                finding = self.build(incident)
                finding.accepted_by, finding.reason = accepted or (None, None)
                fresh = Entry(finding, next(self._numbers))
                if entry:
                    self.entries.pop(key, None)
                entry = self.entries.setdefault(key, fresh)
                if entry is fresh:
                    self._journal(entry)
                    tell(finding)
        elif not set(incident.touch.effects) <= set(entry.finding.effects):
            entry.finding.effects = combined(entry.finding.effects, incident.touch.effects)
            self._journal(entry)
        entry.count += 1
        return entry.finding

    def own(self) -> list[Entry]:
        return [entry for entry in list(self.entries.values()) if entry.pid == os.getpid()]

    def _journal(self, entry: Entry) -> None:
        if self._armed.temporary:  # Nobody would read it.
            return
        self._logbook.flush(always=True)
        self._armed.journal.append(finding=records.encode(entry.finding), id=entry.number)

    def flush_counts(self) -> None:
        for entry in [] if self._armed.temporary else self.own():
            if entry.count > entry.journalled_count:
                entry.journalled_count = entry.count
                self._armed.journal.append(count=entry.count, id=entry.number)

    def merged(self) -> list[Finding]:
        merger, process = Merger(), Process(host(), os.getpid(), self._logbook.rank)
        for entry in self.own():
            merger.add(entry.finding, process, entry.count)
        return merger.findings()
