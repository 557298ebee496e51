"""Puts the watchers in place, and switches each on only while it can find something.

There is no lock here. This code runs inside imports, which hold locks of their own.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from contextlib import suppress

from cuda_init_guard import _runtimes as registry
from cuda_init_guard._base import EarlyCudaInitError
from cuda_init_guard._model.history import History
from cuda_init_guard._model.touch import INITIALIZES_TORCH, POISONS_FORK, Touch
from cuda_init_guard._process.answering import Answering
from cuda_init_guard._process.containment import Containment
from cuda_init_guard._process.judge import Judge
from cuda_init_guard._process.libraries import Libraries
from cuda_init_guard._process.logbook import Logbook
from cuda_init_guard._process.native import NativeCalls
from cuda_init_guard._process.parts import Parts
from cuda_init_guard._process.recorder import Recorder
from cuda_init_guard._rules import RULES
from cuda_init_guard._system.frames import Frame, capture
from cuda_init_guard._watch.environment import EnvironmentWatch
from cuda_init_guard._watch.scopes import SHIELD, Scopes
from cuda_init_guard._watch.window import Window

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from cuda_init_guard._process.armed import Armed
    from cuda_init_guard._system.frames import Stack

_VARIABLES = *registry.DEVICE_VARIABLES, *(n for rule in RULES.values() for n in rule.variables)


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
        self._environment = EnvironmentWatch(_VARIABLES, self.look, self._wrote)
        self.history = History(dict(self._environment.values), registry.CUDA_VARIABLES)
        self._judge = Judge(self.history, self.window, self.scopes, self.recorder, self.logbook)
        self._answering = Answering(armed, self.history, self.window, self.scopes, self.logbook)
        shared = self._judge, self.recorder, self.logbook, self._containment, self._answering
        parts = Parts(*shared, self._rewire, self._is_watching)
        self.native: NativeCalls = NativeCalls(parts, lambda: self._libraries.is_in_harmless_call())
        self._libraries: Libraries = Libraries(self.native, parts)
        self._watching = True
        self._fork_stacks: dict[int, Stack | None] = {}  # By thread.
        self._unwatch_errors: Callable[[], None] | None = None

    @property
    def untouched(self) -> bool:
        return self._judge.untouched and not (self.native.started() or self.logbook.has_gap)

    def start(self) -> None:
        self._environment.install()
        if not self._armed.imports.installed:
            self.logbook.gap("This Python's imports could not be watched.")
        self.reconfigure()
        self._safely(self._libraries.catch_up, self._armed.temporary)

    def reconfigure(self) -> None:
        settings = self._armed.settings
        self._safely(self.window.aim, settings.until)
        self._safely(lambda: self.native.start(precise=settings.precise))
        self._safely(self._rewire)
        self.logbook.flush()

    def stop(self) -> None:
        self._containment.running = False
        self._environment.remove()
        self.window.release()
        self._rewire()
        self.native.stop()
        if self._armed.temporary and self._answering.shield:
            self._answering.shield.outlive_guard()
        if self._unwatch_errors:
            self._unwatch_errors()

    def look(self) -> None:
        self.native.probe_quietly()

    def finish(self) -> None:
        """The last look, when the process or a check ends."""
        self.look()
        with suppress(EarlyCudaInitError):
            self._safely(self._judge.placed)
        self._error_seen(getattr(sys, "last_value", None) or sys.exc_info()[1])
        self._safely(self._check_watchers)
        if self.window.open and self.window.others_are_importing:
            self.logbook.gap("A thread was still importing when its process ended.")
        self.recorder.flush()

    def _check_watchers(self) -> None:
        if self.window.open and self._armed.imports.was_undone:
            self.logbook.gap("Somebody removed the guard's hooks on imports.")
        self._libraries.check()

    def _is_watching(self) -> bool:
        self._environment.catch_up()
        return self._watching

    def _rewire(self) -> None:
        running = self._containment.running
        answering = running and self._answering.is_on
        if answering:
            self._answering.load()
        elif self._answering.shield:
            self._answering.shield.forget()
        self._watching = running and (answering or self._judge.needs_calls)
        # Until torch has initialised, a later harm may need to know which line froze what.
        learning = running and INITIALIZES_TORCH not in self.history.frozen_by
        self._libraries.switch(running, self._watching, answering, self._watching or learning)
        self.native.watch_uses(running and self.history.bad_fork is None and self._judge.needs_uses)

    def imported(self, name: str, file: str) -> None:
        def where() -> Stack:
            return [*capture(), Frame(file, 0, "<module>", name)]

        self._libraries.imported(name, where if file else None)
        if self.window.open and self.window.until != "imports":
            self._safely(self.window.hook_target)
        if file:
            self.native.probe(where)

    def forking(self) -> None:
        self.look()
        poisoned = POISONS_FORK in self.history.frozen_by
        self._fork_stacks[get_ident()] = capture() if poisoned else None
        if poisoned:
            import cuda_init_guard._watch.errors  # noqa: F401  # A child is no place to import.

    def started_child(self) -> None:
        self._fork_stacks.pop(get_ident(), None)
        self.history.started_child()
        self._safely(self._rewire)

    def in_child(self) -> None:
        self.history.forked(self._fork_stacks.pop(get_ident(), None))
        self.recorder.raised = False
        self.logbook.forked()
        self.window.forked()
        if self.history.bad_fork is not None and not self._unwatch_errors:
            from cuda_init_guard._watch.errors import watch_reports

            self._unwatch_errors = watch_reports(self._error_seen)
        self._safely(self._rewire)

    def _error_seen(self, error: BaseException | None) -> None:
        trace = error and error.__traceback__
        if not (error and trace) or self.history.bad_fork is None or self._containment.thread.busy:
            return
        while trace.tb_next:
            trace = trace.tb_next
        touch = Touch("raise", (), capture(trace.tb_frame), self.history.variables)
        with suppress(EarlyCudaInitError):
            self._safely(self._judge.ask, lambda rule: rule.raised(touch, error, self.history))

    def _wrote(self, name: str, value: str | None) -> None:
        self.history.wrote(name, value, capture())
        if self._answering.shield and name in registry.DEVICE_VARIABLES:
            self._safely(self._answering.shield.list_changed, self.history.variables)
        self._safely(self._rewire)

    def _close_window(self) -> None:
        self.look()
        self._safely(self._check_watchers)
        self.window.open = False
        self.logbook.learn(reached=True)
        self.recorder.flush()
        self._rewire()

    def enter_scope(self, kind: str, reason: str) -> Callable[[BaseException | None], None]:
        self.look()
        scope = self.scopes.enter(kind, reason)
        self._rewire()

        def leave(error: BaseException | None) -> None:
            self.look()
            self.scopes.leave(scope)
            self._rewire()
            if kind == SHIELD and self._answering.shield:
                self._answering.shield.forget()
            if scope.error and not error:  # Something inside the block swallowed it.
                raise scope.error

        return leave
