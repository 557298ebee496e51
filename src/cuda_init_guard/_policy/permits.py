"""Matches findings with a baseline, in constant time for each.

A baseline holds one permit for each culprit and each way to it. A permit is for one line, so a new
line beside an accepted one finds none left, wherever the lines have moved.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cuda_init_guard._model.finding import Finding, Site
from cuda_init_guard._policy.baseline import Entry, Way
from cuda_init_guard._rules import absorber_of

# No line of the user's leads there; or, in version 1, it does not matter which.
_NO_WAY = Way("", "")
_LIKENESSES = 5


class _Permit(NamedTuple):
    """A culprit as reached by one way: what the baseline grants, or what a finding needs."""

    entry: Entry
    way: Way

    def likeness(self, step: int) -> tuple[object, ...]:
        """What two permits must share, from the closest match to the loosest."""
        source, call, way = self.entry.source, self.entry.call, self.way.source
        details = (source, way), (source,), (call, way), (call,), ()
        return step, *self.entry.key, self.way.module, self.way.function, *details[step]


class _Need(NamedTuple):
    """`line` tells a second sighting of one line from a further line that looks the same."""

    line: tuple[object, ...]
    permit: _Permit
    site: Site | None


class Permits:
    """Hands out a baseline's permits, and remembers who holds each."""

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries
        self._by_way = any(entry.entries is not None for entry in entries)
        self._permits = [_Permit(e, way) for e in entries for way in e.entries or [_NO_WAY]]
        self._alike: dict[tuple[object, ...], list[int]] = {}  # Each is used from its end.
        for number, permit in reversed(list(enumerate(self._permits))):
            for step in range(_LIKENESSES):
                self._alike.setdefault(permit.likeness(step), []).append(number)
        self._holders: dict[int, tuple[object, ...]] = {}
        self._held: dict[tuple[object, ...], _Permit] = {}

    def grant(self, findings: Iterable[Finding]) -> None:
        """The closest matches go first, so that it is the new line that is left without."""
        needs = [need for finding in findings for need in self._needs(finding)]
        for step in range(_LIKENESSES):
            for line, permit, _ in needs:
                numbers = self._alike.get(permit.likeness(step), [])
                while numbers and line not in self._held:
                    number = numbers.pop()
                    if self._holders.setdefault(number, line) == line:
                        self._held[line] = self._permits[number]

    def lacking(self, finding: Finding) -> list[Site | None]:
        """The finding's entries that have no permit. None stands for the finding as a whole."""
        return [need.site for need in self._needs(finding) if not self._is_met(need)]

    def reason(self, finding: Finding) -> str:
        held = (self._held[need.line] for need in self._needs(finding) if need.line in self._held)
        return next((permit.entry.reason for permit in held), "")

    def unused(self) -> Iterator[str]:
        used = Counter(id(self._permits[number].entry) for number in self._holders)
        left = [p for number, p in enumerate(self._permits) if number not in self._holders]
        yield from (str(entry) for entry in self._entries if not used[id(entry)])
        for entry, way in left:
            if used[id(entry)]:
                yield f"{entry} from {way.module}:{way.function}"

    def _needs(self, finding: Finding) -> Iterator[_Need]:
        entry, culprit = Entry.of(finding), finding.culprit
        line = entry.key, culprit.file, culprit.line, culprit.source
        if not (self._by_way and finding.entries):
            yield _Need(line, _Permit(entry, _NO_WAY), None)
            return
        for site in finding.entries:
            way = Way.of(site)
            yield _Need((line, site.file, site.line, way), _Permit(entry, way), site)

    def _is_met(self, need: _Need) -> bool:
        # A running process meets a line's weaker finding before the one that will absorb it.
        entry, way = need.permit
        stronger = _Permit(entry._replace(rule=absorber_of(entry.rule)), way)
        absorbed = stronger.entry.rule != entry.rule and stronger.likeness(1) in self._alike
        return need.line in self._held or absorbed
