"""Which findings are accepted, and which fail. The baseline is loaded only where one is set."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from cuda_init_guard._base import SetupError
from cuda_init_guard._model.finding import BY_BASELINE, BY_PATTERN, IN_PROCESS, Finding
from cuda_init_guard._rules import RULES, rule_of
from cuda_init_guard._settings.allow import matches

if TYPE_CHECKING:
    from cuda_init_guard._model.report import Report
    from cuda_init_guard._policy.baseline import Permits
    from cuda_init_guard._settings import Settings

_UNFILED = "*"


class Patterns:
    """Finds the `allow` patterns that match a finding, without trying each.

    Each pattern is filed under the rarest of the names that a matching culprit must have.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._order = {pattern: place for place, pattern in enumerate(patterns)}
        names = {pattern: _plain_names(pattern) for pattern in self._order}
        counts = Counter(name for some in names.values() for name in some)
        self._by_name: dict[str, list[str]] = {}
        for pattern, some in names.items():
            rarest = min(some, key=counts.__getitem__, default=_UNFILED)
            self._by_name.setdefault(rarest, []).append(pattern)

    def matching(self, finding: Finding) -> list[str]:
        """In the order in which they were given."""
        site = finding.culprit
        names = {
            _UNFILED,
            *f"{site.module}.{site.owner}.{site.function}.{site.qualname}".split("."),
        }
        filed = [pattern for name in names for pattern in self._by_name.get(name, ())]
        # A journal of version 1 names no class, so a pattern that names one may match all the same.
        candidates = filed if site.qualname else self._order
        return sorted((p for p in candidates if matches(p, finding)), key=self._order.__getitem__)


def _plain_names(pattern: str) -> list[str]:
    names = [] if "[" in pattern else re.split("[:.]", pattern)
    return [n for n in names if n.isidentifier() and n.lower().replace("_", "-") not in RULES]


class Policy:
    """The `allow` patterns, the baseline and `fail-on`, as they bear on findings."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._patterns = Patterns(settings.allow)
        self._permits: Permits | None = None  # As the sightings so far have used them.
        if settings.baseline:
            from cuda_init_guard._policy import baseline

            self._permits = baseline.Permits(baseline.read(settings.baseline))

    def judge_one(self, finding: Finding) -> None:
        """Marks one sighting of a running process. Asking again gives the same answer."""
        self._mark([finding], self._permits)

    def apply(self, findings: list[Finding]) -> list[str]:
        """Marks all of a run's findings, and returns the entries that matched none.

        A finding that the baseline accepts by only some of its ways becomes two, in place: one
        with the new ways, and an accepted one with the rest.
        """
        permits = self._permits and self._permits.afresh()
        used = self._mark(findings, permits)
        unused = [f"allow {pattern}" for pattern in self.settings.allow if pattern not in used]
        if not permits:
            return unused
        findings[:] = [part for finding in findings for part in _parts(finding, permits)]
        return unused + [f"baseline {entry}" for entry in permits.unused()]

    def _mark(self, findings: list[Finding], permits: Permits | None) -> set[str]:
        """Returns the patterns that matched."""
        used, left = set(), []
        for finding in findings:
            patterns = self._patterns.matching(finding)
            used.update(patterns)
            if finding.accepted_by in IN_PROCESS:
                finding.fails = False
            elif patterns:
                _accept(finding, BY_PATTERN, self.settings.allow[patterns[0]])
            else:
                left.append(finding)
        if permits:
            permits.grant(left)
        for finding in left:
            if not permits or permits.lacking(finding):
                finding.accepted_by = finding.reason = None
                finding.fails = self._is_serious(finding)
            else:
                _accept(finding, BY_BASELINE, permits.reason(finding))
        return used

    def _is_serious(self, finding: Finding) -> bool:
        if self.settings.fail_on == "harm":
            return not rule_of(finding.rule).is_hazard
        return finding.level == "error" or self.settings.fail_on == "warning"


def _accept(finding: Finding, by: str, reason: str) -> Finding:
    finding.accepted_by, finding.reason, finding.fails = by, reason or None, False
    return finding


def _parts(finding: Finding, permits: Permits) -> Iterator[Finding]:
    new = set() if finding.allowed else set(filter(None, permits.lacking(finding)))
    if new and (old := [site for site in finding.entries if site not in new]):
        yield replace(finding, entries=[site for site in finding.entries if site in new])
        yield _accept(replace(finding, entries=old), BY_BASELINE, permits.reason(finding))
    else:
        yield finding


def judge(report: Report, settings: Settings, partial: bool = False) -> Report:
    """`partial` says that the run covered only some of what the policy is for."""
    unused = Policy(settings).apply(report.findings)
    # Where something went unchecked, an entry may match what was not seen.
    report.unused = [] if partial or report.gaps or report.cut_short else unused
    report.conditions["fail_on"] = settings.fail_on
    return report


def check_baseline(settings: Settings, updating: bool) -> None:
    """Finds a missing or broken baseline before the slow part."""
    if updating and not settings.baseline:
        raise SetupError("updating the baseline needs the baseline setting, which names the file")
    if settings.baseline and (not updating or os.path.lexists(settings.baseline)):
        Policy(settings)


def update_baseline(
    report: Report, settings: Settings, finished: bool = True, partial: bool = False
) -> Report:
    """Accepts today's findings, unless the run could not check. Then judges the report."""
    from cuda_init_guard._policy import baseline
    from cuda_init_guard._policy.baseline import Entry, Permits

    path, exists = settings.baseline, os.path.lexists(settings.baseline)
    if report.gaps or not finished:
        report.gaps.append(f"The baseline {path} was not written: this run could not check.")
        report.unchecked = True
        return judge(report, settings if exists else settings.changed(baseline=None))
    judge(report, settings.changed(baseline=None))
    kept = [f for f in report.findings if not f.allowed and f.rule in RULES]
    # A reason belongs to the culprit, by whichever ways that is reached now.
    old = Permits(
        [entry._replace(entries=None) for entry in (baseline.read(path) if exists else [])]
    )
    old.grant(kept)
    if partial and list(old.unused()):
        report.gaps.append(
            f"The baseline {path} was not written: it has entries that this part of the suite does "
            "not reach. Run the whole suite, or delete the file first."
        )
        return judge(report, settings)
    baseline.write(path, [Entry.of(f)._replace(reason=old.reason(f)) for f in kept])
    report.notes.append(f"Wrote the baseline {path}; findings in it: {len(kept)}.")
    return judge(report, settings)
