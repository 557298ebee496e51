"""Turns incidents into findings: journal first, then print, then raise."""

from __future__ import annotations

import os
from contextlib import suppress

from cuda_init_guard._base import EarlyCudaInitError
from cuda_init_guard._journal import QUIET

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cuda_init_guard._model.finding import Finding
    from cuda_init_guard._model.touch import Incident
    from cuda_init_guard._policy.verdict import Policy
    from cuda_init_guard._process.armed import Armed
    from cuda_init_guard._process.ledger import Ledger
    from cuda_init_guard._process.logbook import Logbook
    from cuda_init_guard._watch.scopes import Scope


class Recorder:
    """Does what the mode asks for with each incident. Its parts load with the first one."""

    def __init__(self, armed: Armed, logbook: Logbook) -> None:
        self._armed = armed
        self._logbook = logbook
        self._ledger: Ledger | None = None
        self._policy: Policy | None = None
        self._start_folder = ""
        with suppress(OSError):
            self._start_folder = os.getcwd()
        self.raised = False

    @property
    def ledger(self) -> Ledger:
        if not self._ledger:
            from cuda_init_guard._process.ledger import Ledger

            self._ledger = self._ledger or Ledger(self._armed, self._logbook, self._start_folder)
        return self._ledger

    @property
    def needs_report(self) -> bool:
        return bool(self._ledger and self._ledger.entries) or self._logbook.needs_report

    def record(self, incidents: list[Incident], scope: Scope | None) -> None:
        if not incidents:
            return
        reason = scope.reason if scope else None
        entries = [self.ledger.enter(incident, reason) for incident in incidents]
        if any(entry.count == 1 for entry in entries):
            self._announce()
        forbidden = scope is not None and reason is None
        if not (forbidden or self._armed.settings.mode == "raise"):
            return
        self._apply_policy()
        if failing := [entry.finding for entry in entries if entry.finding.fails]:
            from cuda_init_guard._report import text

            error = EarlyCudaInitError(text.block(failing[0], text.PLAIN))
            if scope and forbidden:
                scope.error = scope.error or error
            self.raised |= self._armed.settings.mode == "raise"
            raise error

    def pointer(self, incident: Incident) -> str:
        """One line for the note on torch's own error."""
        from cuda_init_guard._report import text

        return f"cuda-init-guard: {text.brief(self.ledger.build(incident))}"

    def findings(self) -> list[Finding]:
        findings = self.ledger.merged()
        self._apply_policy().apply(findings)
        return findings

    def flush(self, *, always: bool = False) -> None:
        self._logbook.flush(always=always)
        if self._ledger:
            self._ledger.flush_counts()

    def replay(self) -> None:
        """Copies what is known into a journal that was chosen after arming."""
        self._logbook.replay()
        if self._ledger:
            self._ledger.replay()
        self.flush()

    def _apply_policy(self) -> Policy:
        from cuda_init_guard._policy.verdict import Policy

        if not self._policy or self._policy.settings is not self._armed.settings:
            self._policy = Policy(self._armed.settings)
        self._policy.apply([entry.finding for entry in list(self.ledger.entries.values())])
        return self._policy

    def _announce(self) -> None:
        if self._armed.run.printing == QUIET:
            return
        from cuda_init_guard._process.printer import announce

        self._apply_policy()
        for entry in self.ledger.own():
            if not entry.announced and not entry.finding.allowed:
                entry.announced = True
                announce(entry.finding, self._armed.run)
