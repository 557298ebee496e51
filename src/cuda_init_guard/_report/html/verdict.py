"""The top of the page: the verdict, and all that forbids calling the run clean."""

from cuda_init_guard._model.report import Report
from cuda_init_guard._report import text
from cuda_init_guard._report.html import parts
from cuda_init_guard._report.html.markup import Markup, folded, joined, preformatted, tag

_MOST_GAPS = 6


def draw(report: Report) -> Markup:
    words = tag("p.tool", "cuda-init-guard"), tag("h1", title(report))
    header = tag(f"header.{_tone(report)}", *words, tag("p", text.summary(report)))
    gaps = [_gap(label, gap) for label, gap in _unseen(report)]
    return joined(header, folded(gaps, _MOST_GAPS, "gaps") if gaps else "")


def title(report: Report) -> str:
    lines = {parts.place_of(site) for f in report.failing for site in parts.own_lines(f)}
    if lines:
        also = ", and not everything was checked" if _unseen(report) else ""
        return f"{parts.counted(len(lines), 'line')} to change{also}"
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
    gaps += [("Not checked", gap) for gap in report.gaps if gap not in report.limits]
    return gaps + [("Limit of the simulator", limit) for limit in report.limits]


def _gap(label: str, gap: str) -> Markup:
    first, _, output = gap.partition("\n")
    words = tag("p", tag("b", f"{label}: "), first)
    return tag("div.gap.warning", words, output and preformatted(output))
