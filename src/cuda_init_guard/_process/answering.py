"""Decides which touches the shield answers."""

from __future__ import annotations

from cuda_init_guard._model.touch import FORBIDDEN, IN_SHIELD, SHIELDING, STARTS_DRIVER, When
from cuda_init_guard._system.interruptions import HandlersPostponed, pass_on_interruption
from cuda_init_guard._watch.scopes import SHIELD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from cuda_init_guard._model.history import History
    from cuda_init_guard._model.touch import Touch
    from cuda_init_guard._process.armed import Armed
    from cuda_init_guard._process.logbook import Logbook
    from cuda_init_guard._process.shielding import Shielding
    from cuda_init_guard._runtimes import Call
    from cuda_init_guard._watch.scopes import Scopes
    from cuda_init_guard._watch.window import Window


class Answer:
    """What torch would have returned, or raised."""

    def __init__(self, result: object = None, error: BaseException | None = None) -> None:
        self._result, self._error = result, error

    def give(self) -> object:
        if self._error:
            raise self._error
        return self._result


class Answering:
    """The guard's side of the shield. The shield itself loads only once it is asked for."""

    def __init__(
        self, armed: Armed, history: History, window: Window, scopes: Scopes, logbook: Logbook
    ) -> None:
        self._armed, self._history, self._logbook = armed, history, logbook
        self._window, self._scopes = window, scopes
        self.shield: Shielding | None = None
        self.calls: tuple[Call, ...] = ()

    @property
    def is_on(self) -> bool:
        asked = (self._armed.settings.shield and self._window.open) or self._scopes.has(SHIELD)
        return asked and STARTS_DRIVER not in self._history.frozen_by

    def load(self) -> None:
        if not self.shield:
            with HandlersPostponed():
                from cuda_init_guard._process import shielding

            logbook = None if self._armed.temporary else self._logbook
            self.calls, self.shield = shielding.CALLS, shielding.Shielding(logbook)

    def covers(self, touch: Touch) -> bool:
        """Inside a block every touch is covered, and so it counts as early."""
        if not self.is_on:
            return False
        if self._scopes.current((SHIELD,)):
            touch.early = touch.early or When(IN_SHIELD)
            return True
        early = touch.early is not None and touch.early.phase != FORBIDDEN
        return early and self._armed.settings.shield

    def let_through(self, touch: Touch, reason: str) -> None:
        if self.covers(touch):
            touch.unshielded = reason

    def answer(self, touch: Touch, call: Call, *question: Any) -> Answer | None:
        """None where the real call has to go through; `touch` then says why."""
        from cuda_init_guard._process.shielding import AnsweredError, UnansweredError

        assert self.shield
        try:
            answer = Answer(self.shield.answer(call, *question))
        except AnsweredError as answered:
            answer = Answer(error=answered.error)
        except Exception as error:
            pass_on_interruption(error)
            expected = isinstance(error, UnansweredError)
            touch.unshielded = str(error) if expected else f"the shield failed: {error!r}"
            return None
        touch.accepted = SHIELDING
        return answer
