"""What happens at a call into a watched library."""

from contextlib import suppress
from types import FrameType
from typing import Any

from cuda_init_guard._base import EarlyCudaInitError
from cuda_init_guard._model.touch import (
    CACHES_COUNT,
    DRIVER,
    INITIALIZES_TORCH,
    READS_COUNT,
    STARTS_DRIVER,
    Incident,
    Touch,
)
from cuda_init_guard._process.answering import Answer
from cuda_init_guard._process.native import NativeCalls
from cuda_init_guard._process.parts import Parts
from cuda_init_guard._runtimes import Call, Library
from cuda_init_guard._system.frames import Frame, Stack, capture


class LibraryCalls:
    """Makes touches of what the wrappers and tripwires of one library see."""

    def __init__(self, library: Library, native: NativeCalls, parts: Parts) -> None:
        self._library, self._native, self._parts = library, native, parts
        self._judge, self._history = parts.judge, parts.judge.history
        self._safely, self._thread = parts.containment.run, parts.containment.thread

    def around(self, call: Call, function: Any, args: Any, kwargs: Any) -> Any:
        if call.refuses_fork:
            return self._launch(function, args, kwargs)
        moves = call.chooses_gpu and self._safely(self._choose_gpu, args, kwargs)
        if self._thread.busy or not (moves or self._matters(call, args, kwargs)):
            return function(*args, **kwargs)
        self._native.probe(thorough=True)
        asked = self._safely(self._asked, call, function, args, kwargs, capture())
        if isinstance(asked, Answer):
            return asked.give()
        if not asked:
            return function(*args, **kwargs)
        touch, harms = asked
        self._thread.busy = True
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            self._safely(self._annotate, error, harms)
            raise
        finally:
            self._thread.busy = False
        self._safely(self._returned, touch, result, moves)
        return result

    def _matters(self, call: Call, args: Any, kwargs: Any) -> bool:
        """Past the window, only a call that could meet a harm or freeze something new."""
        if self._parts.is_watching():
            return True
        effects = self._safely(self._library.effects_of, call, args, kwargs) or ()
        return any(e != READS_COUNT and e not in self._history.frozen_by for e in effects)

    def _choose_gpu(self, args: Any, kwargs: Any) -> bool:
        gpu = self._library.gpu_chosen(args, kwargs)
        if moves := gpu is not None and gpu != self._history.chosen_gpu:
            self._history.chosen_gpu = gpu
        return moves

    def tripped(self, call: Call, caller: FrameType | None) -> None:
        if not self._thread.busy and self._matters(call, (), {}):
            self._native.probe(thorough=True)
            self._safely(self.touched, call, (), {}, capture(caller))

    def tested(self, call: Call, caller: FrameType) -> None:
        if not self._thread.busy:
            touch = Touch(call.path, (), capture(caller), self._history.variables)
            self._safely(self._judge.ask, lambda rule: rule.tested(touch, caller))

    def touched(self, call: Call, args: Any, kwargs: Any, stack: Stack) -> None:
        """A call that is seen, but that no wrapper stands in front of."""
        if touch := self._new_touch(call, args, kwargs, stack):
            self._parts.answering.let_through(touch, "the function was bound before the shield")
            self._let_happen(touch)

    def _asked(
        self, call: Call, function: Any, args: Any, kwargs: Any, stack: Stack
    ) -> Answer | tuple[Touch, list[Incident]] | None:
        if not (touch := self._new_touch(call, args, kwargs, stack)):
            return None
        answering = self._parts.answering
        if answering.covers(touch):
            if answer := answering.answer(touch, call, function, args, kwargs):
                self._judge.answered(touch)
                return answer
        elif call.shield_only:
            return None
        return touch, self._let_happen(touch)

    def _new_touch(self, call: Call, args: Any, kwargs: Any, stack: Stack) -> Touch | None:
        if not (effects := self._library.effects_of(call, args, kwargs)):
            return None
        if not self._library.count_is_cached:  # cache_clear() thaws it.
            self._history.frozen_by.pop(CACHES_COUNT, None)
        self._history.initialized = self._library.initialized
        touch = self._judge.new_touch(call.path, effects, stack, asks=call.asks)
        touch.vendor = self._library.vendor
        return touch

    def _let_happen(self, touch: Touch) -> list[Incident]:
        harms = self._judge.touched(touch)
        self._history.add(touch)
        self._parts.rewire()
        return harms

    def _annotate(self, error: Any, harms: list[Incident]) -> None:
        """Points from the library's own error to its cause. Python 3.10 has no such notes."""
        for incident in harms if hasattr(error, "add_note") else ():
            error.add_note(self._parts.recorder.pointer(incident))

    def _returned(self, touch: Touch, result: object, moved: bool) -> None:
        history, driver = self._history, self._native.driver
        history.driver_has_devices = history.driver_has_devices or driver.has_devices
        self._judge.ask(lambda rule: rule.returned(touch, result, history))
        if history.bad_fork is None:
            started = driver.started() and driver.has_devices
            history.driver_has_devices |= started
            # Where NVML cannot answer (MIG), counting falls back on the driver.
            if started and STARTS_DRIVER not in history.frozen_by:
                touch.effects, touch.asks = touch.effects + DRIVER, False
                history.add(touch)
                self._judge.touched(touch)
            self._native.credit_contexts(touch)
        if moved:
            self._judge.placed()
        history.initialized_since_write |= INITIALIZES_TORCH in touch.effects
        self._parts.rewire()

    def _launch(self, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            with suppress(EarlyCudaInitError):  # The launcher's own error says more.
                self._safely(self._refused, error, function)
            raise

    def _refused(self, error: Exception, launcher: Any) -> None:
        if self._library.is_refusal(error):
            self._native.probe(thorough=True)
            code = launcher.__code__
            inside = Frame(code.co_filename, code.co_firstlineno, code.co_name, launcher.__module__)
            stack = [*capture(), inside]
            self._annotate(error, self._judge.ask(lambda r: r.fork_refused(stack, self._history)))
