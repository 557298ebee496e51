"""From each process's sightings to its steps in order, with like processes folded into one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cuda_init_guard._model.finding import Finding, Process, Site
from cuda_init_guard._model.report import Lane
from cuda_init_guard._report.html import parts
from cuda_init_guard._rules import rule_of
from cuda_init_guard._rules.fork_after_init import ForkAfterInit

TOUCH, TRIGGER, HARM = "touch", "trigger", "harm"
_MOST_UNFOLDED = 4


@dataclass(eq=False)
class Step:
    """Something that a process did, and the sightings that tell of it."""

    kind: str
    site: Site | None
    findings: list[Finding] = field(default_factory=list)
    causes: list[Step] = field(default_factory=list)


@dataclass
class Story:
    """The steps of processes that did the same. `forks` were harmed by some of these steps."""

    lanes: list[Lane]
    steps: list[Step] = field(default_factory=list)
    forks: list[Story] = field(default_factory=list)

    def step(self, kind: str, site: Site | None, finding: Finding, before: Step | None) -> Step:
        """Adds a step unless it is there, at the end or else ahead of one that it led to."""
        same = (s for s in self.steps if (s.kind, _at(s.site)) == (kind, _at(site)))
        step = next(same, None) if site else None
        if step is None:
            step = Step(kind, site)
            place = self.steps.index(before) if before in self.steps else len(self.steps)
            self.steps.insert(place, step)
        step.findings.append(finding)
        return step


class _Family(NamedTuple):
    """A process, and the children that it forked after touching CUDA."""

    parent: Lane
    forks: list[Lane]


def stories(lanes: list[Lane]) -> list[Story]:
    fold = len(lanes) > _MOST_UNFOLDED
    alike: dict[Hashable, list[_Family]] = {}
    for family in _families(lanes):
        forks = frozenset(_likeness(lane, fold) for lane in family.forks)
        alike.setdefault((_likeness(family.parent, fold), forks), []).append(family)
    return [_family_story(families, fold) for families in alike.values()]


def _families(lanes: list[Lane]) -> Iterator[_Family]:
    forks: dict[tuple[str, int], list[Lane]] = {}
    for lane in filter(_inherited, lanes):
        forks.setdefault((lane.process.host, lane.parent or 0), []).append(lane)
    for lane in sorted(lanes, key=_order):
        if not _inherited(lane):
            yield _Family(lane, forks.pop((lane.process.host, lane.process.pid), []))
    # A parent whose touch was not early has no lane of its own.
    for (host, pid), children in forks.items():
        yield _Family(Lane(Process(host, pid, None), None, [], []), children)


def _inherited(lane: Lane) -> set[parts.Place]:
    """The touches that the process's parent is known to have made."""
    return {parts.place_of(f.culprit) for f in lane.findings if f.rule == ForkAfterInit.name}


def _order(lane: Lane) -> tuple[bool, int, str, int]:
    host, pid, rank = lane.process
    return rank is not None, rank or 0, host, pid


def _likeness(lane: Lane, fold: bool) -> Hashable:
    """Cards and the values written differ from rank to rank, and are shown for each."""
    if not fold:
        return lane.process
    return tuple(
        (f.rule, f.allowed, *map(_at, (f.culprit, f.trigger, f.use))) for f in lane.findings
    )


def _at(site: Site | None) -> parts.Place | None:
    return parts.place_of(site) if site else None


def _family_story(families: list[_Family], fold: bool) -> Story:
    parent = Story([family.parent for family in families])
    _tell(parent, parent)
    alike: dict[Hashable, list[Lane]] = {}
    for lane in sorted((lane for family in families for lane in family.forks), key=_order):
        alike.setdefault(_likeness(lane, fold), []).append(lane)
    for lanes in alike.values():
        parent.forks.append(Story(lanes))
        _tell(parent.forks[-1], parent)
    return parent


def _tell(story: Story, parent: Story) -> None:
    inherited = _inherited(story.lanes[0])
    for finding, *twins in zip(*(lane.findings for lane in story.lanes), strict=True):
        if rule_of(finding.rule).is_hazard:
            story.step(TOUCH, finding.culprit, finding, None)
            continue
        harm = later = story.step(HARM, finding.use, finding, None)
        if finding.trigger or finding.changes:
            doer = parent if finding.rule == ForkAfterInit.name else story
            later = doer.step(TRIGGER, finding.trigger, finding, harm)
            later.findings += twins
        doer = parent if parts.place_of(finding.culprit) in inherited else story
        harm.causes.append(doer.step(TOUCH, finding.culprit, finding, later))
