"""An index of `allow` patterns."""

import re
from collections import Counter
from collections.abc import Iterable

from cuda_init_guard._model.finding import Finding
from cuda_init_guard._rules import RULES
from cuda_init_guard._settings.allow import matches

_UNFILED = "*"


class Patterns:
    """Finds the `allow` patterns that match a finding, without trying each.

    Each pattern is filed under the rarest of the names that a matching culprit must have.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._order = {pattern: place for place, pattern in enumerate(patterns)}
        names = {pattern: _plain_names(pattern) for pattern in self._order}
        counts = Counter(name for some in names.values() for name in some)
        self._by_name: dict[str, list[str]] = {}
        for pattern, some in names.items():
            rarest = min(some, key=counts.__getitem__, default=_UNFILED)
            self._by_name.setdefault(rarest, []).append(pattern)

    def matching(self, finding: Finding) -> list[str]:
        """In the order in which they were given."""
        site = finding.culprit
        names = {
            _UNFILED,
            *f"{site.module}.{site.owner}.{site.function}.{site.qualname}".split("."),
        }
        filed = [pattern for name in names for pattern in self._by_name.get(name, ())]
        # A journal of version 1 names no class, so a pattern that names one may match all the same.
        candidates = filed if site.qualname else self._order
        return sorted((p for p in candidates if matches(p, finding)), key=self._order.__getitem__)


def _plain_names(pattern: str) -> list[str]:
    names = [] if "[" in pattern else re.split("[:.]", pattern)
    return [n for n in names if n.isidentifier() and n.lower().replace("_", "-") not in RULES]
