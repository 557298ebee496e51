"""The foot of the page: what a report says beside its findings."""

from cuda_init_guard._model.report import Remedy, Report
from cuda_init_guard._report import advice
from cuda_init_guard._report.html.markup import Markup, folded, joined, preformatted, section, tag

_MOST_ITEMS = 10
_CONDITIONS = ("python", "until", "fail_on", "processes", "simulation")


def draw(report: Report) -> Markup:
    conditions = [
        f"{name}: {value}" for name in _CONDITIONS if (value := report.conditions.get(name))
    ]
    lists = (
        ("remedies", "Remedies tried", [_remedy(remedy) for remedy in report.remedies]),
        ("notes", "Notes", report.notes),
        ("modules", "Skipped for want of an optional module", report.skipped),
        ("entries", "No longer matches", report.unused),
    )
    sections = [
        section(noun, title, "", folded([tag("li", i) for i in items], _MOST_ITEMS, noun, "ul"))
        for noun, title, items in lists
        if items
    ]
    if report.reproducer:
        code = preformatted(report.reproducer)
        sections.append(section("reproducer", "Reproducer for a bug report", "", code))
    return joined(*sections, tag("footer", "; ".join(conditions)))


def _remedy(remedy: Remedy) -> Markup:
    left = f" ({advice.counted(remedy.errors_left, 'error')} left)" if remedy.errors_left else ""
    return joined(tag("b", remedy.result), " ", tag("code", remedy.action), left)
