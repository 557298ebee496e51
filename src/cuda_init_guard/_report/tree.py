"""The ways from one line of the user's down to its culprits, drawn as a tree."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from cuda_init_guard._model.finding import Finding, Site
from cuda_init_guard._report import words
from cuda_init_guard._report.groups import Group, place
from cuda_init_guard._report.style import WIDTH, Style

_MOST_ROWS, _LABEL_COLUMN, _SHORT_SOURCE = 12, 66, 48
_NO_LINE = "(--precise, or `check`, names the line)"
_UNKNOWN_HOPS = Site("...", 0, "", "", path="...")


@dataclass
class _Node:
    """A hop. Several findings share it as far as their chains agree."""

    location: str
    text: str = ""
    labels: list[str] = field(default_factory=list)
    children: dict[object, "_Node"] = field(default_factory=dict)


def row(site: Site, width: int = WIDTH) -> str:
    return f"{site.location}  {_source(site, width)}".rstrip()


def draw(group: Group, firsts: Collection[object], style: Style) -> list[str]:
    """The group's line, and then the rows below it. `firsts` are the places to mark as first."""
    root = _Node(group.line.location, _source(group.line, WIDTH))
    if _is_users(group):
        root.labels.append("your line")
    shown, hidden = (group.findings, []) if style.verbose else _choose(group, firsts)
    named: set[str] = set()
    level = group.gravest.level
    for finding in shown:
        culprit = _add(root, group.line, finding)
        site = finding.culprit
        labels = [_package(site)] if site.distribution and _package(site) not in named else []
        labels += [finding.level] * (finding.level != level)
        labels += ["first touch"] * (place(site) in firsts and finding.when is not None)
        culprit.labels += labels
        named.add(_package(site))
    if hidden:
        packages = Counter(_package(finding.culprit) for finding in hidden)
        where = words.listed((name for name, _ in packages.most_common()), 4)
        root.children["more"] = _Node(f"{words.counted(len(hidden), 'more line')} in {where}")
    head = style.line(_labelled(f"{root.location}  {root.text}".rstrip(), root), "bold")
    return [head, *map(style.line, _rows(root, "  ", style))]


def outer_hops(group: Group) -> list[Site]:
    """The imports that lead to the group's line."""
    chain = group.findings[0].chain
    return next((chain[:n] for n, site in enumerate(chain) if site.is_at(group.line)), [])


def _is_users(group: Group) -> bool:
    return group.findings[0].entry is not None and not group.line.distribution


def _choose(group: Group, firsts: Collection[object]) -> tuple[list[Finding], list[Finding]]:
    """Those that fit, and the rest. Each package gets a line before any gets its second."""
    turns: Counter[str] = Counter()
    ranked = []
    for number, finding in enumerate(group.findings):
        package = _package(finding.culprit)
        turns[package] += 1
        is_first = place(finding.culprit) in firsts
        ranked.append((not is_first, finding.level != "error", turns[package], number))
    rows: set[object] = set()
    chosen: set[int] = set()
    for *_, number in sorted(ranked):
        hops = tuple(map(place, _hops(group.line, group.findings[number])))
        needed = rows | {hops[: depth + 1] for depth in range(len(hops))}
        if len(needed) <= _MOST_ROWS or not chosen:
            rows = needed
            chosen.add(number)
    numbered = list(enumerate(group.findings))
    return [f for n, f in numbered if n in chosen], [f for n, f in numbered if n not in chosen]


def _hops(line: Site, finding: Finding) -> list[Site]:
    """The chain below `line`. It may be the chain of another way, which holds from the culprit."""
    chain = finding.chain
    for start, gap in (line, []), (finding.culprit, [_UNKNOWN_HOPS, finding.culprit]):
        for index, site in reversed(list(enumerate(chain))):
            if site.is_at(start):
                return gap + chain[index + 1 :]
    return [] if finding.culprit.is_at(line) else [finding.culprit]


def _add(root: _Node, line: Site, finding: Finding) -> _Node:
    """Returns the culprit's node."""
    node = culprit = root
    last = line
    for last in _hops(line, finding):
        node = node.children.setdefault(place(last), _Node(last.location))
        if last.is_at(finding.culprit):
            culprit, node.text = node, _source(last, _SHORT_SOURCE)
    name = finding.call.rpartition(".")[2]
    if not finding.effects:
        return culprit
    if node is root:
        if name not in line.source:
            root.children[finding.call] = _Node(f"{finding.call}()")
    elif name in last.source or not node.text:
        node.text = f"{name}()"
    else:
        node.text += f" -> {name}()"
    return culprit


def _rows(parent: _Node, indent: str, style: Style) -> Iterator[str]:
    last, other, down = style.twigs
    nodes = list(parent.children.values())
    width = max((len(node.location) for node in nodes if node.text), default=0)
    for node in nodes:
        twig, below = (last, "   ") if node is nodes[-1] else (other, down)
        yield _labelled(f"{indent}{twig}{node.location:<{width}}  {node.text}".rstrip(), node)
        yield from _rows(node, indent + below, style)


def _labelled(text: str, node: _Node) -> str:
    return f"{text:<{_LABEL_COLUMN}} <- {', '.join(node.labels)}" if node.labels else text


def _source(site: Site, width: int) -> str:
    if not site.line:
        return _NO_LINE
    return site.source if len(site.source) <= width else f"{site.source[: width - 3]}..."


def _package(site: Site) -> str:
    name = f"{site.distribution} {site.version}"
    return name if site.distribution else site.owner.partition(".")[0]
