"""What happens at a call into a watched library."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from cuda_init_guard._model.history import History
from cuda_init_guard._model.touch import (
    CACHES_COUNT,
    DRIVER,
    INITIALIZES_TORCH,
    STARTS_DRIVER,
    Touch,
)
from cuda_init_guard._process.containment import Containment
from cuda_init_guard._process.judge import Judge
from cuda_init_guard._process.native import NativeCalls
from cuda_init_guard._process.recorder import Recorder
from cuda_init_guard._runtimes.table import Call, Library
from cuda_init_guard._system.frames import Stack, capture


class LibraryCalls:
    """Makes touches of what the wrappers and tripwires of one library see."""

    def __init__(
        self,
        library: Library,
        history: History,
        judge: Judge,
        recorder: Recorder,
        native: NativeCalls,
        containment: Containment,
        rewire: Callable[[], None],
    ) -> None:
        self._library, self._history, self._judge = library, history, judge
        self._recorder, self._native, self._rewire = recorder, native, rewire
        self._safely, self._thread = containment.run, containment.thread

    def around(self, call: Call, function: Any, args: Any, kwargs: Any) -> Any:
        if self._thread.busy:
            return function(*args, **kwargs)
        self._native.probe(thorough=True)
        touch, notes = self._safely(self.touched, call, args, kwargs, capture()) or (None, [])
        self._thread.busy = True
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            for note in notes if hasattr(error, "add_note") else ():
                error.add_note(note)  # type: ignore[attr-defined, unused-ignore]
            raise
        finally:
            self._thread.busy = False
        if touch:
            self._safely(self._returned, touch, result)
        return result

    def tripped(self, call: Call, caller: FrameType | None) -> None:
        if not self._thread.busy:
            self._native.probe(thorough=True)
            self._safely(self.touched, call, (), {}, capture(caller))

    def tested(self, call: Call, caller: FrameType) -> None:
        if not self._thread.busy:
            self._safely(self._judge.tested, call.path, capture(caller), caller)

    def touched(
        self, call: Call, args: Any, kwargs: Any, stack: Stack
    ) -> tuple[Touch | None, list[str]]:
        """Returns the touch, and the notes for an error that the call may now raise."""
        if not (effects := self._library.effects_of(call, args, kwargs)):
            return None, []
        if not self._library.count_is_cached:  # cache_clear() thaws it.
            self._history.frozen_by.pop(CACHES_COUNT, None)
        self._history.initialized = self._library.initialized
        touch = self._judge.new_touch(call.path, effects, stack, asks=call.asks)
        harms = self._judge.touched(touch)
        self._history.add(touch)
        self._rewire()
        return touch, [self._recorder.pointer(incident) for incident in harms]

    def _returned(self, touch: Touch, result: object) -> None:
        history, driver = self._history, self._native.driver
        history.driver_has_devices = driver.has_devices
        self._judge.returned(touch, result)
        # Where NVML cannot answer (MIG), counting falls back on the driver.
        if STARTS_DRIVER not in history.frozen_by and driver.started() and driver.has_devices:
            touch.effects, touch.asks = touch.effects + DRIVER, False
            history.add(touch)
            self._judge.touched(touch)
        history.initialized_since_write |= INITIALIZES_TORCH in touch.effects
        self._rewire()
