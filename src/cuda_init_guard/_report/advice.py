"""What a finding means and what to do about it, in words that every format shares."""

from cuda_init_guard._model.finding import Finding, Site
from cuda_init_guard._rules import rule_of
from cuda_init_guard._rules.fixes import Fix


def headline(finding: Finding) -> str:
    return rule_of(finding.rule).headline(finding)


def harm(finding: Finding) -> str:
    return rule_of(finding.rule).harm(finding)


def fix(finding: Finding) -> str:
    fixes = list(rule_of(finding.rule).fixes(finding))
    ways = ", or ".join(_words(way) for way in fixes if not way.kind.aside)
    return " ".join([f"{ways}.", *(_words(way) for way in fixes if way.kind.aside)])


def _words(way: Fix) -> str:
    places = {"place": _place(way.place), "other": _place(way.other)}
    return way.kind.wording.format(subject=way.subject, **places)


def _place(site: Site | None) -> str:
    if not site:
        return "the write"
    return site.location if site.line else f"the call in {site.location}"


def changes(finding: Finding) -> str:
    def shown(value: str | None) -> str:
        return "unset" if value is None else f'"{value}"'

    return ", ".join(f"{c.variable}: {shown(c.old)} -> {shown(c.new)}" for c in finding.changes)


def accept(finding: Finding) -> str:
    site = finding.culprit
    function = "" if site.function.startswith("<") else f":{site.function}"
    return f'allow = ["{finding.rule}:{site.module}{function}"]'
