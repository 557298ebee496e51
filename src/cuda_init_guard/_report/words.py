"""Phrases about a whole run, which every format shares."""

from collections import Counter
from collections.abc import Iterable

from cuda_init_guard._model.finding import Finding
from cuda_init_guard._model.report import Report
from cuda_init_guard._report import advice, groups
from cuda_init_guard._report.advice import counted, listed
from cuda_init_guard._rules import rule_of

TABLE = "[tool.cuda-init-guard]"
TO_ACCEPT = "To accept these instead, put this in pyproject.toml, or add it to the table there"
_NO_HARM = (
    "No harm followed in this run: these touches were only early. "
    "With --fail-on harm, a run fails only where harm follows."
)
_LONGEST_SETTING, _MOST_PATTERNS = 90, 12
_GPUS = {
    "real": "real GPUs",
    "simulated": "simulated GPUs",
    "none": "no GPU",
}


def is_tolerated(finding: Finding, report: Report) -> bool:
    """A hazard, in a run that fails only on harm."""
    harm_only = report.conditions.get("fail_on") == "harm"
    return harm_only and not finding.allowed and rule_of(finding.rule).is_hazard


def to_act_on(report: Report) -> list[Finding]:
    return [f for f in report.findings if not (f.allowed or is_tolerated(f, report))]


def lines_to_change(findings: Iterable[Finding]) -> dict[groups.Place, str]:
    """Each with the level of the gravest finding that it leads to."""
    found = sorted(groups.by_line(findings), key=lambda group: group.gravest.level == "error")
    return {groups.place(group.line): group.gravest.level for group in found}


def to_accept(report: Report) -> list[str]:
    """One block of TOML for all that fails. Two `allow` lines would not be valid."""
    lines = groups.by_line(report.failing)
    patterns = sorted({pattern for group in lines for pattern in advice.patterns(*group.findings)})
    if len(patterns) > _MOST_PATTERNS:
        return [TABLE, 'baseline = "cuda-init-baseline.json"  # Then run with --update-baseline.']
    line = advice.setting("allow", patterns)
    if len(line) <= _LONGEST_SETTING:
        return [TABLE, line] if patterns else []
    return [TABLE, "allow = [", *(f"    {advice.toml(pattern)}," for pattern in patterns), "]"]


def notes(report: Report) -> list[str]:
    """Each once, and none that is said as a gap."""
    is_whole_run = not ("imports" in report.conditions or report.gaps or report.cut_short)
    harmless = all(rule_of(finding.rule).is_hazard for finding in report.findings)
    said = [*report.notes, *[_NO_HARM] * bool(is_whole_run and harmless and report.failing)]
    return [note for note in dict.fromkeys(said) if note not in report.gaps]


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
        *notes(report),
        *tallies(report),
        *(f"No longer matches: {entry}" for entry in report.unused),
        *(f"Tried ({remedy.result}): {remedy.action}" for remedy in report.remedies),
    ]


def summary(report: Report) -> str:
    levels = Counter(lines_to_change(to_act_on(report)).values())
    counts = [counted(levels[name], name) for name in ("error", "warning") if levels[name]]
    if counts:
        counts[0] = f"{counted(levels.total(), 'line')} to change: {counts[0]}"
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
    shield = "; the shield was on" if report.conditions.get("shield") else ""
    return f"{verdict} ({setting}; {_GPUS[report.conditions['gpus']]}{shield})"
