"""Phrases about a whole run, which every format shares."""

from collections import Counter

from cuda_init_guard._model.finding import Finding
from cuda_init_guard._model.report import Report
from cuda_init_guard._report.advice import counted, listed
from cuda_init_guard._rules import rule_of

_GPUS = {
    "real": "real GPUs",
    "simulated": "simulated GPUs",
    "none": "no GPU here, so code behind a GPU check did not run",
}


def is_tolerated(finding: Finding, report: Report) -> bool:
    """A hazard, in a run that fails only on harm."""
    harm_only = report.conditions.get("fail_on") == "harm"
    return harm_only and not finding.allowed and rule_of(finding.rule).is_hazard


def to_act_on(report: Report) -> list[Finding]:
    return [f for f in report.findings if not (f.allowed or is_tolerated(f, report))]


def limits(report: Report) -> list[str]:
    return [f"A limit of the simulator, not a bug in your program: {gap}" for gap in report.limits]


def other_gaps(report: Report) -> list[str]:
    known = set(report.limits)
    return [gap for gap in report.gaps if gap not in known]


def tallies(report: Report) -> list[str]:
    """A line for the hazards that do not fail, one for what is accepted, and what was skipped."""
    lines = []
    if hazards := [finding for finding in report.findings if is_tolerated(finding, report)]:
        places = (site.location for f in hazards for site in f.entries or [f.own_line])
        touches = counted(len(hazards), "early touch", "es")
        lines.append(f"hazards, which do not fail: {touches} from {listed(places, 3)}")
    if accepters := Counter(finding.accepted_by for finding in report.findings if finding.allowed):
        lines.append(f"accepted: {', '.join(f'{n} by {who}' for who, n in accepters.items())}")
    return lines + [f"skipped: {sentence}" for sentence in report.skipped]


def remarks(report: Report) -> list[str]:
    """All that is neither a finding nor a gap, for the formats that have one place for it."""
    return [
        *report.notes,
        *tallies(report),
        *(f"No longer matches: {entry}" for entry in report.unused),
        *(f"Tried ({remedy.result}): {remedy.action}" for remedy in report.remedies),
    ]


def summary(report: Report) -> str:
    levels = Counter(finding.level for finding in to_act_on(report))
    counts = [counted(levels[name], name) for name in ("error", "warning") if levels[name]]
    if hazards := sum(is_tolerated(finding, report) for finding in report.findings):
        counts.append(counted(hazards, "hazard"))
    if accepted := sum(finding.allowed for finding in report.findings):
        counts.append(f"{accepted} accepted")
    if report.gaps:
        counts.append("could not check everything" if counts else "could not check")
    verdict = ", ".join(counts) or "no findings"
    if report.cut_short:
        verdict = f"{', '.join(counts) or 'nothing found so far'}; cut short: {report.cut_short}"
    torch = report.conditions.get("torch")
    setting = f"torch {torch}" if torch else "torch was not imported"
    return f"{verdict} ({setting}; {_GPUS[report.conditions['gpus']]})"
