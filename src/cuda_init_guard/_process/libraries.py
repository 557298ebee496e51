"""The watched libraries of one process, from their loading on."""

from __future__ import annotations

import sys

from cuda_init_guard import _runtimes as registry
from cuda_init_guard._model.history import IMPORTS_TORCH
from cuda_init_guard._model.touch import DRIVER, Touch
from cuda_init_guard._runtimes import parse_version
from cuda_init_guard._system.frames import capture, is_within
from cuda_init_guard._system.interruptions import HandlersPostponed
from cuda_init_guard._system.machine import machine_gpus

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from cuda_init_guard._process.native import NativeCalls
    from cuda_init_guard._process.parts import Parts
    from cuda_init_guard._runtimes import Call
    from cuda_init_guard._runtimes.wrappers import Wrappers
    from cuda_init_guard._system.frames import Stack


class Libraries:
    """Wraps each library as it loads, and says so where it could not."""

    def __init__(self, native: NativeCalls, parts: Parts) -> None:
        self._native, self._parts = native, parts
        self._history, self._logbook = parts.judge.history, parts.logbook
        self._watched: dict[str, Wrappers] = {}  # By anchor.
        self._wiring: tuple[object, ...] = ()
        self._torch_came_first = False

    def catch_up(self, quietly: bool) -> None:
        """Looks at what happened before the guard woke."""
        for anchor in registry.ANCHORS.keys() & sys.modules.keys():
            self._watch(anchor)
        libraries = [self._watched[a].library for a in registry.REQUIRED & self._watched.keys()]
        self._torch_came_first = "torch.cuda" in self._watched
        signs = {"the CUDA driver was already started": self._native.started()}
        if self._native.started():
            self._history.add(unknown := Touch("cuInit", DRIVER, [], self._history.variables))
            for gpu in self._native.contexts():
                self._history.opened(gpu, unknown)
        for library in libraries:
            signs[f"{library.package} had already initialised CUDA"] = library.initialized
            signs[f"{library.package} had already cached the GPU count"] = library.count_is_cached
        self._parts.rewire()
        if quietly:
            return
        if evidence := " and ".join(sign for sign, seen in signs.items() if seen):
            advice = "Arm it before the other imports, or set CUDA_INIT_GUARD."
            self._logbook.gap(f"The guard was armed too late: {evidence}. {advice}")
        elif names := " and ".join(library.package for library in libraries):
            unseen = "earlier calls were not seen"
            self._logbook.note(f"{names} was imported before the guard was armed: {unseen}.")

    def imported(self, name: str, where: Callable[[], Stack] | None) -> None:
        """`where` is None for a module that has no file, or that failed to load."""
        safely = self._parts.containment.run
        if where and machine_gpus() == "simulated":
            from cuda_init_guard import _simulate

            safely(_simulate.loaded, name)
        if name in registry.ANCHORS and name not in self._watched and name in sys.modules:
            safely(self._watch, name)
        for wrappers in list(self._watched.values()) if where else ():
            if is_within(name, wrappers.library.package):
                safely(wrappers.loaded, name, where)
        if name == "torch" and where and not self._torch_came_first:
            touch = Touch("import torch", (), capture(), self._history.variables)
            self._history.frozen_by.setdefault(IMPORTS_TORCH, touch)

    def _watch(self, anchor: str) -> None:
        with HandlersPostponed():
            from cuda_init_guard._process.calls import LibraryCalls
            from cuda_init_guard._runtimes.wrappers import Wrappers

            library = registry.describe(anchor)
            calls = LibraryCalls(library, self._native, self._parts)
            self._watched[anchor] = wrappers = Wrappers(library, calls, self._logbook)
            self._history.device_variables += library.device_variables
            conditions = library.conditions()
            if version := parse_version(conditions.get("torch", "")):
                self._history.torch_version = version
            self._logbook.learn(**conditions)
            wrappers.wrap_loaded_modules()
            self._wiring = ()
            self._parts.rewire()

    def switch(self, running: bool, watching: bool, answering: bool, tripwires: bool) -> None:
        def wanted(call: Call) -> bool:
            if call.chooses_gpu or call.refuses_fork:
                return running
            return answering if call.shield_only else watching

        known = () if watching else tuple(self._history.frozen_by)
        if self._wiring != (wiring := (running, watching, answering, tripwires, known)):
            self._wiring = wiring
            for wrappers in list(self._watched.values()):
                package = wrappers.library.package
                wrappers.add(c for c in self._parts.answering.calls if is_within(c.path, package))
                wrappers.switch(wanted, tripwires, known)

    def is_in_harmless_call(self) -> bool:
        return any(w.library.is_in_harmless_call() for w in list(self._watched.values()))

    def check(self) -> None:
        for anchor in registry.REQUIRED - self._watched.keys():
            package = anchor.partition(".")[0]
            spec = getattr(sys.modules.get(package), "__spec__", None)
            if sys.modules.get(package) and not getattr(spec, "_initializing", False):
                self._logbook.gap(f"{package} was imported, but {anchor} could not be watched.")
        for wrappers in list(self._watched.values()):
            wrappers.check()
