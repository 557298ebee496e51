"""Which findings are accepted, and which fail."""

import os
from operator import attrgetter

from cuda_init_guard._base import SetupError
from cuda_init_guard._model.finding import BY_BASELINE, BY_PATTERN, IN_PROCESS, Finding
from cuda_init_guard._model.report import Report
from cuda_init_guard._policy import baseline
from cuda_init_guard._policy.baseline import Entry
from cuda_init_guard._rules import absorber_of
from cuda_init_guard._settings import Settings
from cuda_init_guard._settings.allow import matches


class Policy:
    """The `allow` patterns, the baseline and `fail-on`, as they bear on findings."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._baseline = baseline.read(settings.baseline) if settings.baseline else []

    def apply(self, findings: list[Finding]) -> list[str]:
        """Marks each finding. Returns the entries that matched none."""
        allow, used = self.settings.allow, set()
        for finding in findings:
            patterns = [pattern for pattern in allow if matches(pattern, finding)]
            used.update(patterns)
            if finding.accepted_by not in IN_PROCESS:
                finding.accepted_by = BY_PATTERN if patterns else None
                finding.reason = (allow[patterns[0]] or None) if patterns else None
        left = self._apply_baseline([finding for finding in findings if not finding.allowed])
        for finding in findings:
            serious = finding.level == "error" or self.settings.fail_on == "warning"
            finding.fails = serious and not finding.allowed
        unused = [f"allow {pattern}" for pattern in allow if pattern not in used]
        return unused + [f"baseline {entry}" for entry in left]

    def _apply_baseline(self, findings: list[Finding]) -> list[Entry]:
        """An entry accepts one line, so a new line beside an accepted one still fails."""
        left: dict[tuple[str, ...], list[Entry]] = {}
        for entry in self._baseline:
            left.setdefault(entry.key, []).append(entry)
        # The closest matches go first: the same source, then the same call, then any.
        for likeness in map(attrgetter, ("source", "call", "key")):
            for finding in findings:
                wanted = Entry.of(finding)
                candidates = [] if finding.allowed else left.get(wanted.key, [])
                if found := next((e for e in candidates if likeness(e) == likeness(wanted)), None):
                    candidates.remove(found)
                    finding.accepted_by, finding.reason = BY_BASELINE, found.reason or None
        # A running process meets a line's weaker finding before the one that will absorb it.
        lines = {(entry.key, entry.source) for entry in self._baseline}
        for finding in findings:
            entry = Entry.of(finding)._replace(rule=absorber_of(finding.rule))
            if entry.rule != finding.rule and (entry.key, entry.source) in lines:
                finding.accepted_by = BY_BASELINE
        return [entry for entries in left.values() for entry in entries]


def judge(report: Report, settings: Settings) -> Report:
    unused = Policy(settings).apply(report.findings)
    # Where something went unchecked, an entry may match what was not seen.
    report.unused = [] if report.gaps else unused
    return report


def check_baseline(settings: Settings, updating: bool) -> None:
    """Finds a missing or broken baseline before the slow part."""
    if updating and not settings.baseline:
        raise SetupError("updating the baseline needs the baseline setting, which names the file")
    if settings.baseline and (not updating or os.path.lexists(settings.baseline)):
        baseline.read(settings.baseline)


def update_baseline(report: Report, settings: Settings, finished: bool = True) -> Report:
    """Accepts today's findings, unless the run could not check. Then judges the report."""
    path = settings.baseline
    judge(report, settings if os.path.lexists(path) else settings.changed(baseline=None))
    if report.gaps or not finished:
        report.gaps.append(f"The baseline {path} was not written: this run could not check.")
        report.unchecked = True
        return report
    kept = [finding for finding in report.findings if finding.accepted_by in (None, BY_BASELINE)]
    baseline.write(path, [Entry.of(f)._replace(reason=f.reason or "") for f in kept])
    report.notes.append(f"Wrote the baseline {path}; findings in it: {len(kept)}.")
    return judge(report, settings)
