"""Every finding in full. The other sections link here."""

from cuda_init_guard._model.finding import Finding, Site
from cuda_init_guard._model.report import Report
from cuda_init_guard._report import advice
from cuda_init_guard._report.html import parts
from cuda_init_guard._report.html.markup import (
    Markup,
    folded,
    joined,
    labelled,
    preformatted,
    section,
    tag,
)
from cuda_init_guard._rules import rule_of

_MOST_FINDINGS = 5


def draw(report: Report) -> Markup:
    findings = sorted(report.findings, key=parts.gravity)
    lists = {
        "Findings": [_finding(finding) for finding in findings if not finding.allowed],
        "Accepted": [_finding(finding) for finding in findings if finding.allowed],
    }
    return joined(
        *(
            section(title.lower(), title, "", folded(rows, _MOST_FINDINGS, "findings"))
            for title, rows in lists.items()
            if rows
        )
    )


def _finding(finding: Finding) -> Markup:
    accepted = ": ".join(filter(None, [finding.accepted_by, finding.reason]))
    heading = joined(parts.badge(finding), " ", parts.line(finding.culprit))
    summary = tag("summary", tag("span.line", heading), accepted and tag("span.count", accepted))
    # A link to the inside of a closed <details> opens it.
    return tag("details.finding", summary, labelled(*_rows(finding), id=parts.anchor(finding)))


def _rows(finding: Finding) -> list[tuple[str, str]]:
    rule = rule_of(finding.rule)
    effects = f" ({', '.join(finding.effects)})" if finding.effects else ""
    return [
        ("Why", f"{parts.sentence(advice.headline(finding))} {advice.harm(finding)}"),
        ("Call", finding.call + effects),
        ("Package", parts.package(finding.culprit)),
        ("Yours", joined(*(tag("p", parts.line(site)) for site in finding.entries))),
        (rule.trigger_label, parts.line(finding.trigger) if finding.trigger else ""),
        ("Change", advice.changes(finding)),
        (rule.use_label, parts.line(finding.use) if finding.use else ""),
        ("Seen", advice.seen([finding])),
        ("Shield", advice.unshielded(finding)),
        ("Fix", advice.fix(finding)),
        ("Accept", "" if finding.allowed else tag("code", advice.accept(finding))),
        ("Stack", _stack(finding.stack)),
        (f"{rule.trigger_label} stack", _stack(finding.trigger_stack)),
    ]


def _stack(stack: list[Site]) -> str:
    frames = "\n".join(f"{site.location} in {site.function}" for site in stack)
    summary = tag("summary", advice.counted(len(stack), "frame"))
    return frames and tag("details", summary, preformatted(frames))
