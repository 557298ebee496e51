"""The import tree: every way from the program's first line to a touch of CUDA."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace
from itertools import dropwhile

from cuda_init_guard._model.finding import Finding, Site
from cuda_init_guard._model.report import Report
from cuda_init_guard._report import advice, words
from cuda_init_guard._report.groups import chains_of, each_way, first_to_freeze, place
from cuda_init_guard._report.html import parts
from cuda_init_guard._report.html.markup import Markup, folded, joined, section, tag
from cuda_init_guard._system.frames import GUARD, STDLIB, USER

_LEGEND = "Each line runs the lines below it. Only branches that reach CUDA are shown."
_OUTER_STEPS, _INNER_STEPS = 20, 40  # A deeper tree is unreadable, and browsers flatten it.
_MOST_BRANCHES, _MOST_ROWS = 8, 24
# Stands for steps that the report does not hold.
_UNRECORDED = Site("", 0, "", "", path="further lines")


@dataclass
class _Node:
    """One line on the way to a touch."""

    site: Site
    children: dict[parts.Place, _Node] = field(default_factory=dict)
    here: list[Finding] = field(default_factory=list)  # Those whose culprit it is.
    below: list[Finding] = field(default_factory=list)  # Those whose way passes through it.
    to_change: bool = False
    is_first: bool = False
    is_open: bool = False

    @property
    def only_passes_on(self) -> bool:
        return len(self.children) == 1 and not (self.site.source or self.here or self.to_change)


def draw(report: Report) -> str:
    root = _Node(_UNRECORDED)
    to_change = parts.lines_to_change(words.to_act_on(report))
    firsts, chains = first_to_freeze(report.findings), chains_of(report)
    for finding in sorted(report.findings, key=parts.gravity):
        for way in each_way(finding, chains):
            leaf = _add(root, _lines(way), finding, set() if finding.allowed else to_change)
            leaf.is_first |= place(finding.culprit) in firsts
    if not root.children:
        return ""
    _open_what_fits(root)
    return section("tree", "Import tree", _LEGEND, tag("div.tree", _branches(root)))


def _lines(way: Finding) -> list[Site]:
    """A finding holds one stack, so of its other entries a chain or just the two ends are known."""
    for known in (way, replace(way, stack=[])):
        lines = _recorded_way(known)
        if not way.entry or parts.place_of(way.entry) in map(parts.place_of, lines):
            return lines
    return [way.own_line, _UNRECORDED, way.culprit]


def _recorded_way(finding: Finding) -> list[Site]:
    """The stack's module-level lines, and those of its lines whose source the finding has."""
    told = {parts.place_of(s): s for s in [*finding.entries, *finding.chain, finding.culprit]}
    way = [
        told.get(parts.place_of(site), site)
        for site in finding.stack or finding.chain
        if parts.place_of(site) in told
        or (site.function == "<module>" and site.origin not in (STDLIB, GUARD))
    ]
    # A launcher's own lines come before the user's, and are no part of the story.
    known = [i for i, site in enumerate(way) if parts.place_of(site) in told]
    own = [i for i, site in enumerate(way) if site.origin == USER and site.file != "<string>"]
    way = way[min([*known, *own], default=0) :]
    way = [*dropwhile(lambda site: not site.is_at(finding.culprit), reversed(way))][::-1]
    if len(way) > _OUTER_STEPS + _INNER_STEPS:
        way[_OUTER_STEPS:-_INNER_STEPS] = [_UNRECORDED]
    return way or [finding.culprit]


def _add(node: _Node, way: list[Site], finding: Finding, own: set[parts.Place]) -> _Node:
    last_own = max((i for i, site in enumerate(way) if parts.place_of(site) in own), default=0)
    for depth, site in enumerate(way):
        node = node.children.setdefault(parts.place_of(site), _Node(site))
        node.site = site if site.source else node.site
        node.below.append(finding)
        node.to_change |= parts.place_of(site) in own
        node.is_open |= depth < last_own  # No line to change starts out hidden.
    node.here.append(finding)
    return node


def _open_what_fits(root: _Node) -> None:
    """Level by level, so that a big tree shows its outline."""
    rows, queue = 0, deque([root])
    while queue:
        node = queue.popleft()
        shown = list(node.children.values())[: _MOST_BRANCHES + 1]
        added = 0 if node.only_passes_on else len(shown)
        if node.is_open or not added or rows + added <= _MOST_ROWS:
            node.is_open, rows = True, rows + added
            queue += shown


def _branches(parent: _Node) -> Markup:
    branches = [_branch(node) for node in parent.children.values()]
    return folded(branches, _MOST_BRANCHES, "branches", "ul")


def _branch(node: _Node) -> Markup:
    """A run of imports that each only lead to the next is folded."""
    passed = []
    while node.only_passes_on:
        passed.append(node.site)
        [node] = node.children.values()
    shown = tag("div.row", _row(node))
    if node.children:
        count = tag("span.count.closed", advice.counted(len(node.below), "finding"))
        summary = tag("summary.row", _row(node), " ", count)
        shown = tag("details", summary, _branches(node), open=node.is_open)
    return tag(f"li.{parts.tone(*node.below)}", _through(passed), tag("div.node", shown))


def _through(sites: list[Site]) -> str:
    if len(sites) < 2:
        return joined(*(tag("div.through", "through ", site.location) for site in sites))
    summary = tag("summary", f"through {len(sites)} imports")
    return tag("details.through", summary, *(tag("p", site.location) for site in sites))


def _row(node: _Node) -> Markup:
    marks: list[str] = [tag("span.badge.yours", "change this")] if node.to_change else []
    calls = {finding.call: finding for finding in reversed(node.here)}
    marks += [
        parts.link(finding, tag(f"span.badge.{parts.tone(finding)}", call))
        for call, finding in calls.items()
    ]
    facts = ["first touch" * node.is_first, parts.package(node.site)] if node.here else []
    marks.append(tag("span.count", ", ".join(filter(None, facts))))
    line = tag("mark" if node.to_change else "span", parts.line(node.site))
    return joined(line, *(joined(" ", mark) for mark in marks))
