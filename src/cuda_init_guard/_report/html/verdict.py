"""The top of the page: the verdict, and all that forbids calling the run clean."""

from cuda_init_guard._model.report import Report
from cuda_init_guard._report import advice, words
from cuda_init_guard._report.html import parts
from cuda_init_guard._report.html.markup import Markup, folded, joined, preformatted, tag

_MOST_GAPS = 6


def draw(report: Report) -> Markup:
    heading = tag("p.tool", "cuda-init-guard"), tag("h1", title(report))
    header = tag(f"header.{_tone(report)}", *heading, tag("p", words.summary(report)))
    gaps = [_gap(label, gap) for label, gap in _unseen(report)]
    return joined(header, folded(gaps, _MOST_GAPS, "gaps") if gaps else "")


def title(report: Report) -> str:
    if lines := parts.lines_to_change(report.failing):
        also = ", and not everything was checked" if _unseen(report) else ""
        return f"{advice.counted(len(lines), 'line')} to change{also}"
    if _unseen(report):
        return "Not everything was checked"
    return "Nothing fails" if report.findings else "No findings"


def _tone(report: Report) -> str:
    if report.failing:
        return parts.ERROR
    if _unseen(report) or not all(finding.allowed for finding in report.findings):
        return parts.WARNING
    return "clean"


def _unseen(report: Report) -> list[tuple[str, str]]:
    gaps = [("Cut short", report.cut_short)] if report.cut_short else []
    gaps += [("Not checked", gap) for gap in words.other_gaps(report)]
    return gaps + [
        ("A limit of the simulator, not a bug in your program", limit) for limit in report.limits
    ]


def _gap(label: str, gap: str) -> Markup:
    first, _, output = gap.partition("\n")
    said = tag("p", tag("b", f"{label}: "), first)
    return tag("div.gap.warning", said, output and preformatted(output))
