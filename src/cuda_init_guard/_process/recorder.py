"""Turns incidents into findings: journal first, then print, then raise."""

from __future__ import annotations

import os
from contextlib import suppress

from cuda_init_guard._base import EarlyCudaInitError
from cuda_init_guard._model.touch import SHIELDING, Acceptance
from cuda_init_guard._run import QUIET
from cuda_init_guard._system.interruptions import HandlersPostponed
from cuda_init_guard._watch.scopes import ALLOWED, FORBID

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
        self._last_policy: Policy | None = None
        self._start_folder = ""
        with suppress(OSError):
            self._start_folder = os.getcwd()
        self.raised = False

    @property
    def ledger(self) -> Ledger:
        if not self._ledger:
            with HandlersPostponed():
                from cuda_init_guard._process.ledger import Ledger

            self._ledger = self._ledger or Ledger(self._armed, self._logbook, self._start_folder)
        return self._ledger

    @property
    def needs_report(self) -> bool:
        return bool(self._ledger and self._ledger.entries) or self._logbook.needs_report

    def record(self, incidents: list[Incident], scope: Scope | None) -> None:
        if self._armed.temporary:  # With the guard off, nobody asks what the shield answered.
            incidents = [i for i in incidents if i.touch.accepted is not SHIELDING]
        findings = [self.ledger.enter(i, _acceptance(i, scope), self._announce) for i in incidents]
        forbidden = scope is not None and scope.kind == FORBID
        if not (forbidden or self._armed.settings.mode == "raise"):
            return
        for finding in findings:
            self._policy().judge_one(finding)
        # What a block forbids is forbidden, though only harms fail elsewhere.
        in_block = forbidden and self._armed.settings.fail_on == "harm"
        if failing := [f for f in findings if f.fails or (in_block and not f.allowed)]:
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
        self._policy().apply(findings)
        return findings

    def flush(self, *, always: bool = False) -> None:
        self._logbook.flush(always=always)
        if self._ledger:
            self._ledger.flush_counts()

    def _policy(self) -> Policy:
        if not self._last_policy or self._last_policy.settings is not self._armed.settings:
            from cuda_init_guard._policy.verdict import Policy

            self._last_policy = Policy(self._armed.settings)
        return self._last_policy

    def _announce(self, finding: Finding) -> None:
        armed = self._armed
        # With the guard off, a shield() block has no report in which to say what it let through.
        is_silent = armed.run.printing == QUIET and not (armed.temporary and finding.unshielded)
        if is_silent or finding.allowed:
            return
        self._policy().judge_one(finding)
        tolerated = armed.settings.fail_on == "harm" and not (finding.fails or finding.unshielded)
        if not (finding.allowed or tolerated):
            from cuda_init_guard._process.printer import announce

            announce(finding, armed.run)


def _acceptance(incident: Incident, scope: Scope | None) -> Acceptance | None:
    from cuda_init_guard._model.finding import IN_CODE

    if incident.when and incident.touch.accepted:
        return incident.touch.accepted
    return Acceptance(IN_CODE, scope.reason) if scope and scope.kind == ALLOWED else None
