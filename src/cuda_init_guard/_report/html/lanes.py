"""A lane for each process: its GPUs, its steps from top to bottom, and arrows to each harm."""

from dataclasses import replace
from itertools import groupby

from cuda_init_guard._model.finding import Finding
from cuda_init_guard._model.report import Lane, Report
from cuda_init_guard._report import advice
from cuda_init_guard._report.html import parts
from cuda_init_guard._report.html.markup import Markup, folded, joined, section, tag
from cuda_init_guard._report.html.story import HARM, TOUCH, TRIGGER, Step, Story, stories
from cuda_init_guard._rules import absorber_of, rule_of
from cuda_init_guard._rules.stray_context import StrayContext

_LEGEND = "Time runs downwards. An arrow leads from a cause to its harm."
_MOST_FAMILIES, _MOST_TOUCHES, _MOST_HOLDERS, _MOST_VALUES, _TRACKS = 4, 2, 16, 3, 3


def draw(report: Report) -> str:
    # The processes of `check` are the guard's own, and say nothing that the tree does not.
    if not report.lanes or "imports" in report.conditions:
        return ""
    told = stories(_judged(report))
    if len(told) > _MOST_FAMILIES:  # The harmed ones must not be those that are folded away.
        told.sort(key=_gravity)
    shows_host = len({lane.process.host for lane in report.lanes}) > 1
    drawn = [_family(story, shows_host) for story in told]
    families = folded(drawn, _MOST_FAMILIES, "lanes", "div.families")
    return section("lanes", "Processes", _LEGEND, families)


def _judged(report: Report) -> list[Lane]:
    """The policy marks the merged findings, and a lane holds one process's sightings of them."""

    def line(finding: Finding) -> tuple[str, str, int, str]:
        site = finding.culprit
        return absorber_of(finding.rule), site.owner, site.line, site.source

    def judged(sighting: Finding) -> Finding:
        whole = merged.get(line(sighting), sighting)
        accepted_by = sighting.accepted_by or whole.accepted_by
        return replace(sighting, accepted_by=accepted_by, fingerprint=whole.fingerprint)

    merged = {line(finding): finding for finding in report.findings}
    return [lane._replace(findings=[*map(judged, lane.findings)]) for lane in report.lanes]


def _gravity(story: Story) -> int:
    steps = [step for member in (story, *story.forks) for step in member.steps]
    harms = [finding for step in steps if step.kind == HARM for finding in step.findings]
    return parts.TONES.index(parts.tone(*harms))


def _family(parent: Story, shows_host: bool) -> Markup:
    """One grid, so that an arrow can cross from a parent's lane into its child's."""
    members = parent, *parent.forks
    harms = [step for story in members for step in story.steps if step.kind == HARM]
    causes = list(dict.fromkeys(cause for harm in harms for cause in harm.causes))
    rows: list[Markup] = []
    row_of: dict[Step, int] = {}
    for story in members:
        rows.append(_heading(story, story is not parent, shows_host))
        for aside, run in groupby(story.steps, lambda s: s.kind == TOUCH and s not in causes):
            steps = list(run)
            if aside and len(steps) > _MOST_TOUCHES:
                rows.append(_touches(steps))
                continue
            for step in steps:
                rows.append(_step(step))
                row_of[step] = len(rows)
    arrows = [
        _arrow(harm, row_of[cause], row_of[harm], causes.index(cause) % _TRACKS)
        for harm in harms
        for cause in dict.fromkeys(harm.causes)
    ]
    return tag("div.family", *rows, *arrows)


def _arrow(harm: Step, start: int, end: int, track: int) -> Markup:
    place = f"grid-row:{start}/{end};--track:{track}"
    return tag(f"div.arrow.{parts.tone(*harm.findings)}", style=place)


def _heading(story: Story, is_fork: bool, shows_host: bool) -> Markup:
    processes = [lane.process for lane in story.lanes]
    several = len(processes) > 1
    pids = {process.pid for process in processes} - {0}  # 0 is a parent that is not known.
    name = parts.named(processes)
    if is_fork:
        name = "forked children" if several else "forked child"
    elif story.forks and all(process.rank is None for process in processes):
        name = "parents" if several else "parent"
    facts = [f"{len(processes)} processes alike"] if several else []
    if pids and not several and not name.startswith("pid"):
        facts.append(parts.numbered("pid", pids))
    if len(hosts := sorted({process.host for process in processes})) > 1:
        facts.append(f"on {len(hosts)} hosts")
    elif shows_host and not is_fork:
        facts.append(f"on {hosts[0]}")
    title = tag("h3", name), " ", tag("span.count", ", ".join(facts))
    return tag("div.lane.fork" if is_fork else "div.lane", *title, _gpus(story))


def _gpus(story: Story) -> str:
    holders: dict[tuple[int, ...], list[Lane]] = {}
    for lane in story.lanes:
        holders.setdefault(tuple(sorted(lane.gpus)), []).append(lane)
    if not any(holders):
        return ""
    strays = [finding for finding in story.lanes[0].findings if finding.rule == StrayContext.name]
    tones = {0: parts.tone(*strays)} if strays else {}
    tiles: list[str] = []
    for gpus, lanes in holders.items():
        who = parts.named([lane.process for lane in lanes]) + ": " if len(holders) > 1 else "holds "
        chips: list[str] = [
            joined(tag(f"span.gpu.{tones.get(c, '')}", f"GPU {c}"), " ") for c in gpus
        ]
        tiles.append(tag("span.holder", who, *(chips or ["no GPU"])))
    return folded(tiles, _MOST_HOLDERS, "holders", "div.gpus")


def _touches(steps: list[Step]) -> Markup:
    """Early touches that led to no harm in this process."""
    lines = [tag("p", parts.line(step.findings[0].culprit)) for step in steps]
    body = tag("details", tag("summary", f"{len(steps)} lines"), *lines)
    return _row(TOUCH, "Touch", [finding for step in steps for finding in step.findings], body)


def _step(step: Step) -> Markup:
    first = step.findings[0]
    rule = rule_of(first.rule)
    body = [tag("p", parts.line(step.site))] if step.site else []
    if step.kind == TOUCH:
        call = "" if first.call in first.culprit.source else first.call
        deed = parts.sentence(advice.headline(first)) if rule.is_hazard else call
        accepted = f" (accepted by {first.accepted_by})" if first.allowed else ""
        return _row(TOUCH, "Touch", step.findings, *body, tag("p.count", deed, accepted))
    if step.kind == TRIGGER:
        values = advice.listed(map(advice.changes, step.findings), _MOST_VALUES)
        return _row(TRIGGER, rule.trigger_label, step.findings, *body, tag("p.count", values))
    harms = {advice.headline(finding): finding for finding in step.findings}
    body += [tag("p.outcome", parts.link(f, parts.sentence(said))) for said, f in harms.items()]
    return _row(HARM, "Use" if step.site else "Harm", step.findings, *body)


def _row(kind: str, label: str, findings: list[Finding], *body: str) -> Markup:
    selector = f"div.step.{kind}.{parts.tone(*findings)}"
    return tag(selector, tag("span.label", label), tag("div", *body))
