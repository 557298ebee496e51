"""Puts the watchers in place, and switches each on only while it can find something.

There is no lock here. This code runs inside imports, which hold locks of their own.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

from cuda_init_guard._model.history import History
from cuda_init_guard._model.touch import DRIVER, POISONS_FORK, STARTS_DRIVER, Touch
from cuda_init_guard._process.calls import LibraryCalls
from cuda_init_guard._process.containment import Containment
from cuda_init_guard._process.judge import Judge
from cuda_init_guard._process.logbook import Logbook
from cuda_init_guard._process.native import NativeCalls
from cuda_init_guard._process.recorder import Recorder
from cuda_init_guard._runtimes import registry
from cuda_init_guard._system.frames import Frame, capture, is_within
from cuda_init_guard._watch.environment import EnvironmentWatch
from cuda_init_guard._watch.scopes import Scopes
from cuda_init_guard._watch.window import Window

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from cuda_init_guard._process.armed import Armed
    from cuda_init_guard._runtimes.wrappers import Wrappers
    from cuda_init_guard._system.frames import Stack


class Guard:
    """The awake part of an armed process: it passes imports, forks and writes to its parts."""

    def __init__(self, armed: Armed) -> None:
        self._armed = armed
        self.logbook = Logbook(armed)
        self.recorder = Recorder(armed, self.logbook)
        self.window = Window(armed.imports, self._close_window)
        self.scopes = Scopes()
        self._containment = Containment(self.logbook.gap)
        self._safely = self._containment.run
        self._environment = EnvironmentWatch(registry.DEVICE_VARIABLES, self._writing, self._wrote)
        self.history = History(dict(self._environment.values), registry.CUDA_VARIABLES)
        self._judge = Judge(self.history, self.window, self.scopes, self.recorder)
        self.native = NativeCalls(self.history, self._judge, self._containment, self._rewire)
        self._watched: dict[str, Wrappers] = {}  # By anchor.
        self._fork_stacks: dict[int, Stack | None] = {}  # By thread.

    @property
    def untouched(self) -> bool:
        started = self.native.driver.started(thorough=True)
        return self._judge.untouched and not (started or self.logbook.has_gap)

    def start(self) -> None:
        self._environment.install()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_child=self._in_child)
        self._safely(self.window.aim, self._armed.settings.until)
        self._safely(self._catch_up)

    def stop(self) -> None:
        self.recorder.flush()
        self._containment.running = False
        self._environment.remove()
        self.window.release()
        self._rewire()

    def finish(self) -> None:
        """The last look, when the process or a check ends."""
        self.native.probe_quietly()
        for anchor in registry.ANCHORS.keys() - self._watched.keys():
            if sys.modules.get(package := anchor.partition(".")[0]):
                self.logbook.gap(f"{package} was imported, but {anchor} could not be watched.")
        self.recorder.flush()

    def _catch_up(self) -> None:
        """Looks at what happened before the guard woke."""
        if not self._armed.imports.installed:
            self.logbook.gap("This Python's imports could not be watched.")
        for anchor in registry.ANCHORS.keys() & sys.modules.keys():
            self._watch(anchor)
        libraries = [wrappers.library for wrappers in self._watched.values()]
        started = self.native.driver.started()
        signs = {"the CUDA driver was already started": started}
        for library in libraries:
            signs[f"{library.package} had already initialised CUDA"] = library.initialized
            signs[f"{library.package} had already cached the GPU count"] = library.count_is_cached
        if started:
            self.history.add(Touch("cuInit", DRIVER, [], self.history.variables))
        if self._armed.temporary:
            return
        if evidence := " and ".join(sign for sign, seen in signs.items() if seen):
            advice = "Arm it before the other imports, or set CUDA_INIT_GUARD."
            self.logbook.gap(f"The guard was armed too late: {evidence}. {advice}")
        elif names := " and ".join(library.package for library in libraries):
            unseen = "earlier calls were not seen"
            self.logbook.note(f"{names} was imported before the guard was armed: {unseen}.")

    def _watch(self, anchor: str) -> None:
        from cuda_init_guard._runtimes.wrappers import Wrappers

        library = registry.describe(anchor)
        parts = self.history, self._judge, self.recorder, self.native, self._containment
        calls = LibraryCalls(library, *parts, self._rewire)
        self._watched[anchor] = wrappers = Wrappers(library, calls, self.logbook)
        self.history.device_variables += library.device_variables
        self.logbook.learn(**library.conditions())
        wrappers.wrap_loaded_modules()
        self._rewire()

    def _rewire(self) -> None:
        """Wrappers are on while a call can be a finding, and tripwires until the driver starts."""
        running = self._containment.running
        watching = running and self._judge.needs_calls
        waiting = watching or (running and STARTS_DRIVER not in self.history.frozen_by)
        for wrappers in list(self._watched.values()):
            wrappers.switch(lambda call: watching, waiting)

    def imported(self, name: str, file: str) -> None:
        def where() -> Stack:
            return [*capture(), Frame(file, 0, "<module>", name)]

        if name in registry.ANCHORS and name not in self._watched and name in sys.modules:
            self._safely(self._watch, name)
        for wrappers in list(self._watched.values()) if file else ():
            if is_within(name, wrappers.library.package):
                self._safely(wrappers.loaded, name, where)
        if self.window.open and self.window.until != "imports":
            self._safely(self.window.hook_target)
        if file:
            self.native.probe(where)

    def _before_fork(self) -> None:
        if self._containment.running:
            self.native.probe_quietly()
            poisoned = POISONS_FORK in self.history.frozen_by
            self._fork_stacks[get_ident()] = capture() if poisoned else None

    def _in_child(self) -> None:
        if self._containment.running:
            if self.history.bad_fork is None:
                self.history.bad_fork = self._fork_stacks.get(get_ident())
            self.recorder.raised = False
            self.logbook.forked()
            self.window.forked()
            self._rewire()

    def _writing(self) -> None:
        self.native.probe_quietly()

    def _wrote(self, name: str, value: str | None) -> None:
        self.history.wrote(name, value, capture())
        self._safely(self._rewire)

    def _close_window(self) -> None:
        self.native.probe_quietly()
        self.window.open = False
        self.logbook.learn(reached=True)
        self.recorder.flush()
        self._rewire()

    def enter_scope(self, reason: str | None) -> Callable[[BaseException | None], None]:
        self.native.probe_quietly()
        scope = self.scopes.enter(reason)
        self._rewire()

        def leave(error: BaseException | None) -> None:
            self.native.probe_quietly()
            self.scopes.leave(scope)
            self._rewire()
            if scope.error and not error:  # Something inside the block swallowed it.
                raise scope.error

        return leave
