"""The small pieces that every section of the page shows in the same way."""

from collections.abc import Collection, Iterable

from cuda_init_guard._model.finding import Finding, Process, Site
from cuda_init_guard._report import advice
from cuda_init_guard._report.groups import by_line
from cuda_init_guard._report.html.markup import Markup, joined, tag
from cuda_init_guard._rules import rule_of

TONES = ERROR, WARNING, ACCEPTED = "error", "warning", "accepted"  # Classes, the gravest first.
_MOST_SPANS = 8

Place = tuple[str, int]


def place_of(site: Site) -> Place:
    """By the short path, since hosts may keep one file in different folders."""
    return site.path, site.line


def lines_to_change(findings: Iterable[Finding]) -> set[Place]:
    return {place_of(group.line) for group in by_line(findings)}


def tone(*findings: Finding) -> str:
    tones = (ACCEPTED if f.allowed else WARNING if f.level == WARNING else ERROR for f in findings)
    return min(tones, key=TONES.index, default=ACCEPTED)


def gravity(finding: Finding) -> tuple[bool, bool, int]:
    """Sorts what fails first, and then harm that has happened before harm that may."""
    return not finding.fails, rule_of(finding.rule).is_hazard, TONES.index(tone(finding))


def anchor(finding: Finding) -> str:
    return f"finding-{finding.fingerprint}"


def badge(finding: Finding) -> Markup:
    label = f"{ACCEPTED if finding.allowed else finding.level} {finding.rule}"
    return tag(f"span.badge.{tone(finding)}", label)


def link(finding: Finding, *children: str) -> Markup:
    return tag("a", *children, href=f"#{anchor(finding)}")


def line(site: Site) -> Markup:
    source = site.source and tag("code.source", site.source)
    hint = tag("span.count", "(`check` names the line)") if site.file and not site.line else ""
    return joined(tag("span.place", site.location), " ", source or hint)


def package(site: Site) -> str:
    return " ".join(filter(None, [site.distribution, site.version]))


def sentence(phrase: str) -> str:
    return f"{phrase[:1].upper()}{phrase[1:]}."


def named(processes: Collection[Process]) -> str:
    """Such as "ranks 0-3, 8", or "pid 77" for what is no rank."""
    ranks = {process.rank for process in processes if process.rank is not None}
    pids = {process.pid for process in processes if process.rank is None}
    return "; ".join(numbered(*pair) for pair in (("rank", ranks), ("pid", pids)) if pair[1])


def numbered(noun: str, numbers: set[int]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {advice.listed(advice.spans(numbers), _MOST_SPANS)}"
