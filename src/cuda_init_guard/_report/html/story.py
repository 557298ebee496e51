"""From each process's sightings to its steps in order, with like processes folded into one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cuda_init_guard._model.finding import Finding, Process, Site
from cuda_init_guard._model.report import Lane
from cuda_init_guard._report.html.parts import Place, place_of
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

    def find(self, kind: str, site: Site | None) -> Step | None:
        same = (step for step in self.steps if step.kind == kind and _at(step.site) == _at(site))
        return next(same, None) if site else None

    def add(self, kind: str, site: Site | None, finding: Finding, *later: Step | None) -> Step:
        """A step that is not there yet goes last, or else ahead of those known to be `later`."""
        if not (step := self.find(kind, site)):
            places = (place for place, other in enumerate(self.steps) if other in later)
            self.steps.insert(next(places, len(self.steps)), step := Step(kind, site))
        step.findings.append(finding)
        return step


class _Member(NamedTuple):
    """A process, and which of its harms' touches its parent made."""

    lane: Lane
    inherited: frozenset[Place] = frozenset()


_Family = tuple[_Member, list[_Member]]  # A process, and the children that inherited from it.


def stories(lanes: list[Lane]) -> list[Story]:
    fold = len(lanes) > _MOST_UNFOLDED
    alike: dict[Hashable, list[_Family]] = {}
    for parent, forks in _families(sorted(lanes, key=_order)):
        likeness = _likeness(parent, fold), frozenset(_likeness(fork, fold) for fork in forks)
        alike.setdefault(likeness, []).append((parent, forks))
    return [_family_story(families, fold) for families in alike.values()]


def _order(lane: Lane) -> tuple[bool, int, str, int]:
    host, pid, rank = lane.process
    return rank is not None, rank or 0, host, pid


def _families(lanes: list[Lane]) -> Iterator[_Family]:
    early = {lane.process[:2]: _early_touches(lane) for lane in lanes}
    heads = []
    forks: dict[tuple[str, int], list[_Member]] = {}
    for lane in lanes:
        parent = lane.process.host, lane.parent or 0
        if inherited := _inherited(lane, early.get(parent, set())):
            forks.setdefault(parent, []).append(_Member(lane, inherited))
        else:
            heads.append(lane)
    for lane in heads:
        yield _Member(lane), forks.pop(lane.process[:2], [])
    # A parent whose touch was not early has no lane of its own.
    for (host, pid), children in forks.items():
        yield _Member(Lane(Process(host, pid, None), None, [], [])), children


def _early_touches(lane: Lane) -> set[Place]:
    return {place_of(f.culprit) for f in lane.findings if rule_of(f.rule).is_hazard}


def _inherited(lane: Lane, parents_touches: set[Place]) -> frozenset[Place]:
    """A child that had run its parent's early line itself would have a sighting of it."""
    unseen = parents_touches - _early_touches(lane)
    return frozenset(
        place_of(finding.culprit)
        for finding in lane.findings
        if finding.rule == ForkAfterInit.name
        or (finding.use and place_of(finding.culprit) in unseen)
    )


def _likeness(member: _Member, fold: bool) -> Hashable:
    """GPUs and the values written differ from rank to rank, and are shown for each."""
    lane = member.lane
    seen = [(f.rule, f.allowed, _at(f.culprit), _at(f.trigger), _at(f.use)) for f in lane.findings]
    return None if fold else lane.process, member.inherited, *seen


def _at(site: Site | None) -> Place | None:
    return place_of(site) if site else None


def _family_story(families: list[_Family], fold: bool) -> Story:
    parent = _story([head for head, _ in families], None)
    alike: dict[Hashable, list[_Member]] = {}
    for _, forks in families:
        for fork in forks:
            alike.setdefault(_likeness(fork, fold), []).append(fork)
    parent.forks = [_story(forks, parent) for forks in alike.values()]
    return parent


def _story(members: list[_Member], parent: Story | None) -> Story:
    story = Story([member.lane for member in members])
    parent = parent or story
    for finding, *twins in zip(*(lane.findings for lane in story.lanes), strict=True):
        if rule_of(finding.rule).is_hazard:
            story.add(TOUCH, finding.culprit, finding)
            continue
        harm, trigger = story.add(HARM, finding.use, finding), None
        # The use may be an early touch as well, which is then there already.
        is_other = _at(finding.use) != _at(finding.culprit)
        use = story.find(TOUCH, finding.use) if is_other else None
        if finding.trigger or finding.changes:
            doer = parent if finding.rule == ForkAfterInit.name else story
            trigger = doer.add(TRIGGER, finding.trigger, finding, use, harm)
            trigger.findings += twins
        doer = parent if place_of(finding.culprit) in members[0].inherited else story
        harm.causes.append(doer.add(TOUCH, finding.culprit, finding, trigger, use, harm))
    return story
