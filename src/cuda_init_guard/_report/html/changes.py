"""The user's lines to change, each with why and how."""

from cuda_init_guard._model.report import Report
from cuda_init_guard._report import advice, words
from cuda_init_guard._report.groups import Group, by_line
from cuda_init_guard._report.html import parts
from cuda_init_guard._report.html.markup import Markup, folded, labelled, section, tag

_MOST_OPEN, _MOST_LINES, _MOST_REASONS, _MOST_CULPRITS = 3, 10, 3, 3


def draw(report: Report) -> str:
    lines: dict[parts.Place, list[Group]] = {}
    for group in by_line(words.to_act_on(report)):
        lines.setdefault(parts.place_of(group.line), []).append(group)
    if not lines:
        return ""
    panels = [_panel(groups, number < _MOST_OPEN) for number, groups in enumerate(lines.values())]
    return section("changes", "What to change", "", folded(panels, _MOST_LINES, "lines"))


def _panel(groups: list[Group], is_open: bool) -> Markup:
    findings = [finding for group in groups for finding in group.findings]
    fails = any(finding.fails for finding in findings)
    count = advice.counted(len(findings), "finding") + ("" if fails else ", not failing")
    summary = tag("summary", tag("span.line", parts.line(groups[0].line)), tag("span.count", count))
    reasons = folded([*map(_reason, groups)], _MOST_REASONS, "reasons")
    return tag(f"details.change.{parts.tone(*findings)}", summary, reasons, open=is_open)


def _reason(group: Group) -> Markup:
    gravest = group.gravest
    headline = tag("b", parts.sentence(advice.headline(gravest)))
    culprits = [
        tag("p", parts.link(finding, parts.line(finding.culprit)))
        for finding in group.findings
        if not finding.culprit.is_at(group.line)
    ]
    return labelled(
        ("Why", tag("p", headline, " ", advice.harm(gravest), " ", parts.badge(gravest))),
        ("Where", folded(culprits, _MOST_CULPRITS, "lines") if culprits else ""),
        ("Shield", advice.unshielded(*group.findings)),
        ("Fix", tag("p.fix", advice.fix(*group.findings))),
    )
