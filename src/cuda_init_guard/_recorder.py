"""Turns incidents into findings: journal first, then print, then raise."""

from __future__ import annotations

import os
import sys
from itertools import count

from cuda_init_guard import EarlyCudaInitError
from cuda_init_guard._frames import culprit_index
from cuda_init_guard._journal import error_stream, machine_gpus, say
from cuda_init_guard._rules import combined

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from cuda_init_guard._model import Finding
    from cuda_init_guard._policy import Policy
    from cuda_init_guard._rules import Incident
    from cuda_init_guard._session import Session
    from cuda_init_guard._watch.scopes import Scope

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")


class _Entry:
    """One rule at one line, however often it fires."""

    def __init__(self, finding: Finding, number: int) -> None:
        self.finding = finding
        self.number = number
        self.pid = os.getpid()
        self.count = 0
        self.journalled_count = 1
        self.announced = False


class Recorder:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._entries: dict[tuple[object, ...], _Entry] = {}
        self._numbers = count()
        self._notes: dict[str, bool] = {}
        self._conditions: dict[str, Any] = {}
        self._journalled_conditions: object = None
        self._policy: Policy | None = None
        self._start_folder = _working_folder()
        self.raised = False

    @property
    def has_news(self) -> bool:
        waiting = ":" in self._session.settings.until and not self._conditions.get("reached")
        return bool(self._entries or self._notes or waiting)

    @property
    def gaps(self) -> bool:
        return any(self._notes.values())

    def describe(self, torch: str, gpu_build: bool) -> None:
        gpus = machine_gpus()
        if gpus == "real" and (not gpu_build or os.environ.get("CUDA_VISIBLE_DEVICES") == ""):
            gpus = "none"
        self._conditions |= {"torch": torch, "gpus": gpus}
        if gpus == "simulated":
            self._conditions["simulation"] = "driver" if gpu_build else "python"
        self.flush()

    def window_closed(self) -> None:
        self._conditions["reached"] = True
        self.flush()

    def note(self, text: str, *, gap: bool) -> None:
        """A gap is a note that forbids calling the run clean."""
        if text not in self._notes:
            self._notes[text] = gap
            self._session.journal.append(**{"gap" if gap else "note": text})
            if gap and self._session.run.voice == "full":
                say(f"cuda-init-guard: {text}\n")

    def forked(self) -> None:
        self.raised = False
        self._notes = {}
        self._journalled_conditions = self._stamp()

    def record(self, incidents: list[Incident], scope: Scope | None) -> None:
        reason = scope.reason if scope else None
        entries = [self._entry(incident, reason) for incident in incidents]
        forbidden = scope is not None and reason is None
        if not entries or not (forbidden or self._session.settings.mode == "raise"):
            return
        self._apply_policy()
        if failing := [entry.finding for entry in entries if entry.finding.fails]:
            from cuda_init_guard._report import text

            error = EarlyCudaInitError(text.block(failing[0], text.PLAIN))
            if scope and forbidden:
                scope.error = scope.error or error
            self.raised |= self._session.settings.mode == "raise"
            raise error

    def pointer(self, incident: Incident) -> str:
        """One line for the note on torch's own error."""
        from cuda_init_guard._report import text

        return f"cuda-init-guard: {text.brief(self.build(incident))}"

    def build(self, incident: Incident) -> Finding:
        from cuda_init_guard._blame import Blame

        blame = Blame(self._start_folder, self._session.checked_packages)
        return blame.finding(incident, self._conditions.get("torch"))

    def _entry(self, incident: Incident, reason: str | None) -> _Entry:
        stack = incident.touch.stack
        line = (*stack[culprit_index(stack)][:2], reason)
        absorbed = incident.rule == "early-device-count" and ("early-init", *line) in self._entries
        key = ("early-init" if absorbed else incident.rule, *line)
        entry = self._entries.get(key)
        # A forked child repeats a finding of its parent's only by making the call itself.
        if not entry or entry.pid != os.getpid():
            finding = self.build(incident)
            if reason is not None:
                finding.accepted_by, finding.reason = "allowed()", reason
            fresh = _Entry(finding, next(self._numbers))
            if entry:
                del self._entries[key]
            entry = self._entries.setdefault(key, fresh)
            if entry is fresh:
                self._journal(entry)
                self._announce()
        elif not set(incident.touch.effects) <= set(entry.finding.effects):
            entry.finding.effects = combined(entry.finding.effects, incident.touch.effects)
            self._journal(entry)
        entry.count += 1
        return entry

    def _own(self) -> list[_Entry]:
        return [entry for entry in list(self._entries.values()) if entry.pid == os.getpid()]

    def _journal(self, entry: _Entry) -> None:
        self.flush(everything=True, counts=False)
        self._session.journal.append(finding=entry.finding.to_record(), id=entry.number)

    def replay(self) -> None:
        """Copies what is known into a journal that was chosen after arming."""
        self._journalled_conditions = None
        for text, gap in self._notes.items():
            self._session.journal.append(**{"gap" if gap else "note": text})
        for entry in self._own():
            entry.journalled_count = 1
            self._journal(entry)
        self.flush()

    def _stamp(self) -> dict[str, Any]:
        ranks = (os.environ.get(name, "") for name in _RANK_VARIABLES)
        rank = next((int(rank) for rank in ranks if rank.isdecimal()), None)
        python = sys.version.split()[0]
        return self._conditions | {"rank": rank, "python": python, "until": self._until}

    @property
    def _until(self) -> str:
        return self._session.settings.until

    def flush(self, *, everything: bool = False, counts: bool = True) -> None:
        """Journals conditions and counts. A process with nothing to say creates no file."""
        session = self._session
        wanted = session.settings.journal or session.settings.output or ":" in self._until
        if (everything or wanted) and self._stamp() != self._journalled_conditions:
            self._journalled_conditions = self._stamp()
            session.journal.append(conditions=self._journalled_conditions)
        for entry in self._own() if counts else ():
            if entry.count > entry.journalled_count:
                entry.journalled_count = entry.count
                session.journal.append(count=entry.count, id=entry.number)

    def _apply_policy(self) -> Policy:
        from cuda_init_guard._policy import Policy

        if not self._policy or self._policy.settings is not self._session.settings:
            self._policy = Policy(self._session.settings)
        self._policy.apply([entry.finding for entry in list(self._entries.values())])
        return self._policy

    def _announce(self) -> None:
        from cuda_init_guard._report import text

        voice = self._session.run.voice
        if voice == "quiet":
            return
        self._apply_policy()
        for entry in self._own():
            if not entry.announced and not entry.finding.allowed:
                entry.announced = True
                if self._is_first_to_print(entry.finding):
                    style = text.Style.of(error_stream())
                    render = text.block if voice == "full" else text.brief
                    say(f"cuda-init-guard: {render(entry.finding, style)}\n")

    def _is_first_to_print(self, finding: Finding) -> bool:
        """Ranks that share a standard error print a finding once between them."""
        from zlib import crc32

        try:
            stream = os.fstat(2)
            what = finding.rule, finding.level, finding.culprit.file, finding.culprit.line
            name = f"{stream.st_dev}.{stream.st_ino}.{crc32(ascii(what).encode())}.printed"
            os.makedirs(self._session.run.scratch, 0o700, exist_ok=True)
            os.mkdir(os.path.join(self._session.run.scratch, name))
        except FileExistsError:
            return False
        except OSError:
            pass
        return True

    def findings(self) -> list[Finding]:
        from cuda_init_guard._journal import host
        from cuda_init_guard._merge import Merger
        from cuda_init_guard._model import Process

        merger = Merger()
        process = Process(host(), os.getpid(), self._stamp()["rank"])
        for entry in self._own():
            merger.add(entry.finding, process, entry.count)
        findings = merger.findings()
        self._apply_policy().apply(findings)
        return findings


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
