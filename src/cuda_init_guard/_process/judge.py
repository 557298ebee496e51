"""Puts each touch before the rules, and hands what they find to the recorder."""

from collections.abc import Iterable
from contextlib import suppress
from types import FrameType

from cuda_init_guard._model.history import History
from cuda_init_guard._model.touch import FORBIDDEN, Effects, Incident, Touch, When, only_counts
from cuda_init_guard._process.recorder import Recorder
from cuda_init_guard._rules import RULES
from cuda_init_guard._system.frames import Stack
from cuda_init_guard._watch.scopes import Scopes
from cuda_init_guard._watch.window import Window

# Where one touch breaks two rules, the harm is the one to print first and to raise.
_HARMS_FIRST = sorted(RULES.values(), key=lambda rule: rule.is_hazard)


class Judge:
    """Knows the rules, and nothing of how a touch was seen."""

    def __init__(
        self, history: History, window: Window, scopes: Scopes, recorder: Recorder
    ) -> None:
        self._history = history
        self._window = window
        self._scopes = scopes
        self._recorder = recorder
        self._first = [True]  # Popped by the first touch; a pop is atomic.

    @property
    def untouched(self) -> bool:
        return bool(self._first)

    @property
    def needs_calls(self) -> bool:
        """Whether a call could be a finding now."""
        early = self._window.open or self._scopes.forbidding
        return early or any(rule.is_waiting(self._history) for rule in _HARMS_FIRST)

    def new_touch(self, call: str, effects: Effects, stack: Stack, *, asks: bool) -> Touch:
        touch = Touch(call, effects, stack, self._history.variables, asks=asks)
        with suppress(IndexError):
            touch.first = bool(self._first) and self._first.pop()
        return touch

    def touched(self, touch: Touch) -> list[Incident]:
        """Returns the harms that `touch` meets."""
        self._window.notice(touch.stack)
        scope = self._scopes.current()
        forbidden = scope is not None and scope.reason is None
        touch.early = When(FORBIDDEN) if forbidden else self._window.why_early(touch.stack)
        found = [i for rule in _HARMS_FIRST for i in rule.touched(touch, self._history)]
        if not touch.early and self._window.until == "imports" and not only_counts(touch.effects):
            self._window.close()
        self._record(found)
        return [incident for incident in found if not RULES[incident.rule].is_hazard]

    def returned(self, touch: Touch, result: object) -> None:
        self._record(i for r in _HARMS_FIRST for i in r.returned(touch, result, self._history))

    def tested(self, call: str, stack: Stack, frame: FrameType) -> None:
        touch = Touch(call, (), stack, self._history.variables)
        self._record(incident for rule in _HARMS_FIRST for incident in rule.tested(touch, frame))

    def _record(self, incidents: Iterable[Incident]) -> None:
        self._recorder.record(list(incidents), self._scopes.current())
