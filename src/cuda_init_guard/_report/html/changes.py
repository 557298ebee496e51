"""The user's lines to change, each with why and how."""

from dataclasses import replace

from cuda_init_guard._model.finding import Finding
from cuda_init_guard._model.report import Report
from cuda_init_guard._report import advice
from cuda_init_guard._report.html import parts
from cuda_init_guard._report.html.markup import Markup, folded, section, tag

_MOST_OPEN, _MOST_LINES, _MOST_REASONS, _MOST_CULPRITS = 3, 10, 3, 3


def draw(report: Report) -> str:
    by_line: dict[parts.Place, list[Finding]] = {}
    for finding in sorted(report.findings, key=parts.gravity):
        for site in [] if finding.allowed else parts.own_lines(finding):
            # As reached from this line alone, so that the fix names it.
            way = replace(finding, entry=site, entries=[site]) if finding.entries else finding
            by_line.setdefault(parts.place_of(site), []).append(way)
    if not by_line:
        return ""
    cards = [_card(ways, number < _MOST_OPEN) for number, ways in enumerate(by_line.values())]
    return section("changes", "What to change", "", folded(cards, _MOST_LINES, "lines"))


def _card(findings: list[Finding], is_open: bool) -> Markup:
    alike: dict[str, list[Finding]] = {}
    for finding in findings:
        alike.setdefault(finding.rule, []).append(finding)
    fails = any(finding.fails for finding in findings)
    count = parts.counted(len(findings), "finding") + ("" if fails else ", not failing")
    heading = tag("span.line", parts.line(findings[0].own_line)), tag("span.count", count)
    reasons = folded([_reason(group) for group in alike.values()], _MOST_REASONS, "reasons")
    summary = tag("summary", *heading)
    return tag(f"details.change.{parts.tone(*findings)}", summary, reasons, open=is_open)


def _reason(findings: list[Finding]) -> Markup:
    gravest = max(findings, key=lambda finding: (finding.fails, len(finding.effects)))
    headline = tag("b", parts.sentence(advice.headline(gravest)))
    culprits = [
        tag("p", parts.link(finding, parts.line(finding.culprit)))
        for finding in findings
        if not finding.culprit.is_at(finding.own_line)
    ]
    rows = [("Why", tag("p", headline, " ", advice.harm(gravest), " ", parts.badge(gravest)))]
    rows += [("Where", folded(culprits, _MOST_CULPRITS, "lines"))] if culprits else []
    fixes = dict.fromkeys(map(advice.fix, [gravest, *findings]))
    rows += [("Fix", folded([tag("p.fix", fix) for fix in fixes], 1, "fixes"))]
    return tag("dl", *(part for name, row in rows for part in (tag("dt", name), tag("dd", row))))
