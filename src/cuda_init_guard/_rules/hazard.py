"""What the rules for an early touch have in common."""

from __future__ import annotations

from cuda_init_guard._model.touch import (
    BEFORE_READY,
    BEFORE_TARGET,
    BEFORE_TESTS,
    FORBIDDEN,
    IMPORTING,
    IN_SHIELD,
    Incident,
    When,
)
from cuda_init_guard._rules.fixes import (
    DEFER,
    Fix,
    Kind,
    ask_stateless,
    restart_kernel,
    stateless_twin,
    use_shield,
)
from cuda_init_guard._rules.rule import Rule
from cuda_init_guard._system.frames import USER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from cuda_init_guard._model.finding import Finding
    from cuda_init_guard._model.history import History
    from cuda_init_guard._model.touch import Touch

_AFTER_ENGINE = Kind("after-engine", "run {place} only after the engine has started")
_OUT_OF_BLOCK = Kind("out-of-block", "move {place} out of the block")
_INTO_FIXTURE = Kind("into-fixture", "move {place} into a fixture")
_SAFE_SKIP = Kind(
    "safe-skip", "skip with a condition that leaves CUDA alone: pytest.mark.skipif({subject}, ...)"
)
# Phase -> its words, and how to make a touch later than that.
_PHASES = {
    IMPORTING: ("during an import", DEFER),
    BEFORE_TESTS: ("before the first test", DEFER),
    BEFORE_READY: ("before ready()", _AFTER_ENGINE),
    BEFORE_TARGET: ("before {}", _AFTER_ENGINE),
    IN_SHIELD: ("inside shield()", _OUT_OF_BLOCK),
    FORBIDDEN: ("inside forbid()", _OUT_OF_BLOCK),
}
_ANY_PHASE = ("too early", _AFTER_ENGINE)  # For one that a later release names.


def when_in_words(when: When | None) -> str:
    return _PHASES.get(when.phase, _ANY_PHASE)[0].format(when.target) if when else ""


def when_from_words(words: str) -> When:
    """For journals of version 1, which hold only the words."""
    phases = (When(phase) for phase, (known, _) in _PHASES.items() if known == words)
    return next(phases, When(BEFORE_TARGET, words.removeprefix("before ")))


class Hazard(Rule):
    """A rule that an early touch breaks, if it has the effects that the rule covers."""

    is_hazard = True

    def covers(self, effects: Sequence[str]) -> bool:
        raise NotImplementedError

    def touched(self, touch: Touch, history: History) -> Iterator[Incident]:
        if touch.early and self.covers(touch.effects):
            yield Incident(self.name, touch, when=touch.early)

    def fixes(self, finding: Finding) -> Iterator[Fix]:
        phase = finding.when.phase if finding.when else IMPORTING
        line = finding.own_line
        in_test = line.origin == USER and "test" in line.path and finding.ran_in("_pytest")
        later = (
            _INTO_FIXTURE if in_test and phase != FORBIDDEN else _PHASES.get(phase, _ANY_PHASE)[1]
        )
        if condition := _safe_condition(finding):
            yield Fix(_SAFE_SKIP, finding.culprit, subject=condition)
        yield Fix(later, line)
        if not condition:
            yield from ask_stateless(finding)
        yield from use_shield(finding)
        yield from restart_kernel(finding)


def _safe_condition(finding: Finding) -> str:
    """The condition of the culprit's own `skipif`, with the call's safe twin in it."""
    import re

    twin, name = stateless_twin(finding), finding.call.rpartition(".")[2]
    call = rf"skipif\(([^,()]*?)[\w.]*\b{name}\(0?\)((?:[^,()]|\([^()]*\))*)[,)]"
    # The other twins give another kind of answer, and cannot just be put in.
    found = re.search(call, finding.culprit.source) if twin == f"{name}()" else None
    return f"{found[1]}cuda_init_guard.stateless.{twin}{found[2]}" if found else ""
