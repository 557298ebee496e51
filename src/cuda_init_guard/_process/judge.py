"""Puts what happens before the rules, and hands what they find to the recorder."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from cuda_init_guard._model.history import History
from cuda_init_guard._model.touch import (
    DEFERRAL,
    FORBIDDEN,
    STARTS_DRIVER,
    Effects,
    Incident,
    Touch,
    When,
    only_counts,
)
from cuda_init_guard._process.logbook import Logbook, rank
from cuda_init_guard._process.recorder import Recorder
from cuda_init_guard._rules import RULES, Rule
from cuda_init_guard._system.frames import Stack, culprit_index
from cuda_init_guard._watch.scopes import FORBID, Scopes
from cuda_init_guard._watch.window import Window

# Where one touch breaks two rules, the harm is the one to print first and to raise.
_HARMS_FIRST = sorted(RULES.values(), key=lambda rule: rule.is_hazard)


class Judge:
    """Knows the rules, and nothing of how a touch was seen."""

    def __init__(
        self, history: History, window: Window, scopes: Scopes, recorder: Recorder, logbook: Logbook
    ) -> None:
        self.history = history
        self._window, self._scopes = window, scopes
        self._recorder, self._logbook = recorder, logbook
        self._first = [True]  # Popped by the first touch; a pop is atomic.

    @property
    def untouched(self) -> bool:
        return bool(self._first)

    @property
    def _may_be_early(self) -> bool:
        return self._window.open or self._scopes.has(FORBID)

    @property
    def needs_calls(self) -> bool:
        """Whether a library's call could be a finding now."""
        return self._may_be_early or any(rule.is_waiting(self.history) for rule in _HARMS_FIRST)

    @property
    def needs_uses(self) -> bool:
        """Whether a call into the driver could."""
        return self._may_be_early or any(rule.awaits_use(self.history) for rule in _HARMS_FIRST)

    def new_touch(self, call: str, effects: Effects, stack: Stack, *, asks: bool = True) -> Touch:
        self._window.notice(stack)
        stack = self._window.with_importer(stack)
        touch = Touch(call, effects, stack, self.history.variables, asks=asks)
        if (scope := self._scopes.current()) and scope.kind == FORBID:
            touch.early = When(FORBIDDEN)
        elif early := self._window.why_early(stack):
            touch.early = early
            touch.accepted = DEFERRAL if self._window.is_deferred(stack) else None
        return touch

    def touched(self, touch: Touch) -> list[Incident]:
        """Returns the harms that `touch` meets."""
        with suppress(IndexError):
            touch.first = touch.first or (bool(self._first) and self._first.pop())
        found = [i for rule in _HARMS_FIRST for i in rule.touched(touch, self.history)]
        if touch.asks and STARTS_DRIVER in touch.effects:
            self.history.used()
        if not touch.early and not only_counts(touch.effects):
            self._engine_has_started(touch)
        self._recorder.record(found, self._scopes.current())
        return [incident for incident in found if not RULES[incident.rule].is_hazard]

    def _engine_has_started(self, touch: Touch) -> None:
        """Beside an import in another thread, this touch may yet be that import's."""
        window = self._window
        if window.open and window.until == "imports" and not window.others_are_importing:
            line = touch.stack[culprit_index(touch.stack)]
            self._logbook.conditions["first_use"] = f"{touch.call} at {line.file}:{line.line}"
            window.close()

    def answered(self, touch: Touch) -> None:
        """`touch` never reached CUDA, so it can meet no harm."""
        self.ask(lambda rule: rule.touched(touch, self.history) if rule.is_hazard else ())

    def opened(self, gpu: int, touch: Touch) -> None:
        self.history.opened(gpu, touch)
        self._logbook.learn(cards=sorted(self.history.contexts))
        self.placed()

    def placed(self) -> None:
        if self.history.contexts:
            self.history.rank = rank() or self.history.rank
            self.ask(lambda rule: rule.placed(self.history))

    def ask(self, event: Callable[[Rule], Iterable[Incident]]) -> list[Incident]:
        """Puts an event before every rule."""
        found = [incident for rule in _HARMS_FIRST for incident in event(rule)]
        self._recorder.record(found, self._scopes.current())
        return found
