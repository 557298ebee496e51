"""Calls into CUDA that pass no wrapper: the simulator reports them, and a real driver is asked."""

import sys
from collections.abc import Callable, Container
from contextlib import suppress
from types import ModuleType

from cuda_init_guard._base import EarlyCudaInitError
from cuda_init_guard._model.touch import DRIVER, POISONS_FORK, STARTS_DRIVER, Touch
from cuda_init_guard._process.parts import Parts
from cuda_init_guard._runtimes.driver import DriverProbe
from cuda_init_guard._system.frames import (
    GUARD_FOLDER,
    LIBRARY,
    USER,
    Frame,
    Stack,
    capture,
    origin,
    running_module,
)
from cuda_init_guard._system.machine import machine_gpus
from cuda_init_guard._watch import native_module_loading

_START, _CONTEXT = "cuInit", "cuDevicePrimaryCtxRetain"


class _ProgramFiles:
    """Every file whose lines can be a culprit."""

    def __contains__(self, file: object) -> bool:
        frame = Frame(str(file), 0, "", "__main__")
        return not frame.file.startswith(GUARD_FOLDER) and origin(frame) in (USER, LIBRARY)


class NativeCalls:
    """Makes touches of the starts, uses and contexts that nobody else has answered for."""

    def __init__(self, parts: Parts, is_harmless: Callable[[], bool]) -> None:
        self._is_harmless = is_harmless
        self._parts, self._judge, self._history = parts, parts.judge, parts.judge.history
        self._safely, self._thread = parts.containment.run, parts.containment.thread
        self._traced_files: Container[str] = ()
        self._stop_tracing: Callable[[], None] | None = None
        self._witness: ModuleType | None = None
        self.driver = DriverProbe()

    def start(self, *, precise: bool) -> None:
        if machine_gpus() == "simulated":
            from cuda_init_guard._simulate import witness

            if fault := witness.fault():
                self._parts.logbook.gap(fault)
            else:
                self._witness = witness
                witness.listen(self._heard)
        elif precise and not self._stop_tracing:
            self.trace(_ProgramFiles())

    def stop(self) -> None:
        if self._witness:
            self._witness.watch_uses(False)
            self._witness.listen(None)
        if stop_tracing := self._stop_tracing:
            self._stop_tracing = None
            stop_tracing()

    def watch_uses(self, on: bool) -> None:
        if self._witness:
            self._witness.watch_uses(on)

    def started(self) -> bool:
        if self._witness:
            return bool(self._witness.started())
        return self.driver.started(thorough=True)

    def contexts(self) -> list[int]:
        return list(self._witness.contexts()) if self._witness else self.driver.contexts()

    # The simulator.

    def _heard(self, kind: str, call: str, gpu: int) -> None:
        if kind == "limit":
            self._safely(self._parts.logbook.limit, call)
        elif kind == "context":  # Inside a wrapped call too.
            self._safely(self._opened, gpu, call)
        elif not self._thread.busy:
            self._safely(self._called, kind, call)

    def _called(self, kind: str, call: str) -> None:
        if kind == "use" and self._is_harmless():
            return
        frozen, listed = self._history.frozen_by, self._history.variables["CUDA_VISIBLE_DEVICES"]
        # A cuInit that finds no GPU leaves the list open. It is the runtime that keeps a failure.
        finds_none = call == _START and listed is not None and listed.strip()[:1] in ("", "-")
        may_retry = finds_none and STARTS_DRIVER not in frozen
        self._used(_START if kind == "start" else call, _stack(), kind == "refused")
        if may_retry:
            del frozen[STARTS_DRIVER]

    def _opened(self, gpu: int, call: str) -> None:
        self._judge.opened(gpu, Touch(call, DRIVER, _stack(), self._history.variables))

    def _used(self, call: str, stack: Stack, refused: bool = False) -> None:
        touch = self._judge.new_touch(call, DRIVER, stack)
        touch.refused = refused and POISONS_FORK in self._history.frozen_by
        self._parts.answering.let_through(touch, "it does not go through torch's functions")
        self._history.add(touch)
        try:
            self._judge.touched(touch)
        finally:
            self._parts.rewire()

    # A real driver.

    def probe(self, where: Callable[[], Stack] | None = None, *, thorough: bool = False) -> None:
        """`where` gives the stack to blame; by default it is the running module's."""
        if self._witness or self._thread.busy or self._history.bad_fork is not None:
            return
        if not self.driver.started(thorough=thorough):
            return
        self._history.driver_has_devices = self.driver.has_devices
        unseen_start = STARTS_DRIVER not in self._history.frozen_by
        if unseen_start or self._new_contexts():
            stack = where() if where else running_module(capture(), self._traced_files) or _script()
            self._safely(self._noticed, _START if unseen_start else _CONTEXT, stack)

    def _noticed(self, call: str, stack: Stack) -> None:
        touch = Touch(call, DRIVER, stack, self._history.variables)
        try:
            self._used(call, stack)
        finally:
            self.credit_contexts(touch)

    def _new_contexts(self) -> list[int]:
        return [gpu for gpu in self.driver.contexts() if gpu not in self._history.contexts]

    def credit_contexts(self, touch: Touch) -> None:
        for gpu in [] if self._witness else self._new_contexts():
            self._judge.opened(gpu, touch)

    def probe_quietly(self) -> None:
        """For places that cannot take an exception. The finding is recorded all the same."""
        with suppress(EarlyCudaInitError):
            self.probe(thorough=True)

    def trace(self, files: Container[str]) -> None:
        from cuda_init_guard._watch import lines

        self._traced_files = files
        self._stop_tracing = lines.trace(files, lambda where: self.probe(where, thorough=True))


def _stack() -> Stack:
    """An extension that calls CUDA as it loads has no frame of its own, and is given one."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(GUARD_FOLDER):
        frame = frame.f_back
    if module := native_module_loading(frame):
        return [*capture(), Frame(module[1], 0, "<module>", module[0])]
    return capture()


def _script() -> Stack:
    """At exit no frame is left, and all that is known is that no import did it."""
    script = next(iter(sys.argv), "")
    return [Frame(script if script.endswith(".py") else "<string>", 0, "<module>", "__main__")]
