"""Starts of the driver that no wrapper saw."""

from collections.abc import Callable
from contextlib import suppress

from cuda_init_guard._base import EarlyCudaInitError
from cuda_init_guard._model.history import History
from cuda_init_guard._model.touch import DRIVER, STARTS_DRIVER
from cuda_init_guard._process.containment import Containment
from cuda_init_guard._process.judge import Judge
from cuda_init_guard._runtimes.driver import DriverProbe
from cuda_init_guard._system.frames import Stack, capture, running_module


class NativeCalls:
    """Asks the driver now and then, and makes a touch of a start that nobody has answered for."""

    def __init__(
        self, history: History, judge: Judge, containment: Containment, rewire: Callable[[], None]
    ) -> None:
        self._history, self._judge = history, judge
        self._containment, self._rewire = containment, rewire
        self._traced_files: frozenset[str] = frozenset()
        self.driver = DriverProbe()

    def probe(self, where: Callable[[], Stack] | None = None, *, thorough: bool = False) -> None:
        """`where` gives the stack to blame; by default it is the running module's."""
        if STARTS_DRIVER in self._history.frozen_by or self._containment.thread.busy:
            return
        if self.driver.started(thorough=thorough):
            stack = where() if where else running_module(capture(), self._traced_files)
            self._containment.run(self._started, stack)

    def probe_quietly(self) -> None:
        """For places that cannot take an exception. The finding is recorded all the same."""
        with suppress(EarlyCudaInitError):
            self.probe(thorough=True)

    def trace(self, files: frozenset[str]) -> None:
        from cuda_init_guard._watch import lines

        self._traced_files = files
        lines.trace(files, lambda where: self.probe(where, thorough=True))

    def _started(self, stack: Stack) -> None:
        touch = self._judge.new_touch("cuInit", DRIVER, stack, asks=False)
        self._history.add(touch)
        try:
            self._judge.touched(touch)
        finally:
            self._rewire()
