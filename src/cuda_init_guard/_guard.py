"""Joins the watchers to the rules: what happens at each touch, import, fork and variable write.

There is no lock here. This code runs inside imports, which hold locks of their own.
"""

from __future__ import annotations

import os
import sys
from _thread import _local

from cuda_init_guard import EarlyCudaInitError
from cuda_init_guard._frames import LIBRARY, USER, capture, origin, running_module
from cuda_init_guard._frozen import Frozen
from cuda_init_guard._recorder import Recorder
from cuda_init_guard._rules import (
    CACHES_COUNT,
    INITIALIZES_TORCH,
    POISONS_FORK,
    ROCM_VARIABLES,
    STARTS_DRIVER,
    Incident,
    Touch,
    early_rule,
    only_counts,
)
from cuda_init_guard._watch.driver import DriverProbe
from cuda_init_guard._watch.environment import EnvironmentWatch
from cuda_init_guard._watch.scopes import Scopes
from cuda_init_guard._watch.window import Window

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from cuda_init_guard._frames import Stack
    from cuda_init_guard._rules import Effects
    from cuda_init_guard._session import Session
    from cuda_init_guard._watch.effects import Call
    from cuda_init_guard._watch.torch_calls import TorchWatch

_DRIVER_START = (POISONS_FORK, STARTS_DRIVER)


class _ThreadState(_local):
    busy = False  # Calls made inside a touch, by torch or by the guard, belong to that touch.
    fork_stack: Stack | None = None


class Guard:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.recorder = Recorder(session)
        self.window = Window(session.imports, self._close_window)
        self.scopes = Scopes()
        self.driver = DriverProbe()
        self.frozen = Frozen()
        self.torch: TorchWatch | None = None
        self.traced_files: frozenset[str] = frozenset()
        self._environment = EnvironmentWatch(self._probe_quietly, self._list_changed)
        self._thread = _ThreadState()
        self._first = [True]  # Popped by the first touch; a pop is atomic.
        self._running = True
        self._outlived_stale_list = False

    @property
    def untouched(self) -> bool:
        return bool(self._first) and not (self.driver.started(thorough=True) or self.recorder.gaps)

    def start(self) -> None:
        self._environment.install()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_child=self._in_child)
        self._safely(self.window.aim, self.session.settings.until)
        self._safely(self._catch_up)

    def stop(self) -> None:
        self.recorder.flush()
        self._running = False
        self._environment.remove()
        self.window.release()
        self._rewire()

    def finish(self) -> None:
        """The last look, when the process or a check ends."""
        self._probe_quietly()
        if "torch" in sys.modules and sys.modules["torch"] and not self.torch:
            self.cannot_see("torch was imported, but torch.cuda could not be watched.", gap=True)
        self.recorder.flush()

    def cannot_see(self, text: str, *, gap: bool) -> None:
        self.recorder.note(text, gap=gap)

    def _safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """A fault in the guard becomes a gap in the report, not the program's crash."""
        was_busy, self._thread.busy = self._thread.busy, True
        try:
            return action(*args) if self._running else None
        except EarlyCudaInitError:
            raise
        except Exception as error:
            self.cannot_see(f"The guard failed, and may have missed a touch: {error!r}", gap=True)
        finally:
            self._thread.busy = was_busy

    def _catch_up(self) -> None:
        if not self.session.imports.installed:
            self.cannot_see("This Python's imports could not be watched.", gap=True)
        if "torch.cuda" in sys.modules:
            self._watch_torch()
        signs = {
            "the CUDA driver was already started": self.driver.started(),
            "torch had already initialised CUDA": self.torch and self.torch.initialized,
            "torch had already cached the GPU count": self.torch and self.torch.count_is_cached,
        }
        if self.driver.started():
            self.frozen.add(Touch("cuInit", _DRIVER_START, [], self._environment.values))
        if self.session.temporary:
            return
        if evidence := " and ".join(sign for sign, seen in signs.items() if seen):
            advice = "Arm it before the other imports, or set CUDA_INIT_GUARD."
            self.cannot_see(f"The guard was armed too late: {evidence}. {advice}", gap=True)
        elif self.torch:
            text = "torch was imported before the guard was armed: earlier calls were not seen."
            self.cannot_see(text, gap=False)

    def _watch_torch(self) -> None:
        from cuda_init_guard._watch.torch_calls import TorchWatch

        self.torch = torch = TorchWatch(self)
        if torch.rocm:
            self.frozen.variables += ROCM_VARIABLES
        self.recorder.describe(torch.version_text, torch.gpu_build)
        torch.wrap_loaded_modules()
        self._rewire()

    def _rewire(self) -> None:
        """Wrappers are on while a call can be a finding, and tripwires until the driver starts."""
        if self.torch:
            stale = not self._outlived_stale_list and self.frozen.is_stale(self._environment.values)
            poisoned = self.frozen.bad_fork is not None
            watching = self.window.open or self.scopes.forbidding or stale or poisoned
            waiting = watching or STARTS_DRIVER not in self.frozen.by
            self.torch.switch(self._running and watching, self._running and waiting)

    # Imports, forks, variables and scopes.

    def imported(self, name: str, file: str) -> None:
        if name.startswith("torch"):
            self._safely(self._torch_module_loaded, name, file)
        if self.window.open and self.window.until != "imports":
            self._safely(self.window.hook_target)
        if file:
            self.probe(lambda: [*capture(), (file, 0, "<module>", name)])

    def _torch_module_loaded(self, name: str, file: str) -> None:
        if name == "torch.cuda" and not self.torch and name in sys.modules:
            self._watch_torch()
        elif self.torch and file:
            self.torch.loaded(name)
            if call := self.torch.call_hidden_by_build(name):
                self._touched(call, (), {}, [*capture(), (file, 0, "<module>", name)])

    def _before_fork(self) -> None:
        if self._running:
            self._probe_quietly()
            self._thread.fork_stack = capture() if POISONS_FORK in self.frozen.by else None

    def _in_child(self) -> None:
        if self._running:
            if self.frozen.bad_fork is None:
                self.frozen.bad_fork = self._thread.fork_stack
            self.recorder.forked()
            self.window.forked()
            self._rewire()

    def _list_changed(self) -> None:
        self._outlived_stale_list = False
        self._safely(self._rewire)

    def _close_window(self) -> None:
        self._probe_quietly()
        self.window.open = False
        self.recorder.window_closed()
        self._rewire()

    def enter_scope(self, reason: str | None) -> Callable[[BaseException | None], None]:
        self._probe_quietly()
        scope = self.scopes.enter(reason)
        self._rewire()

        def leave(error: BaseException | None) -> None:
            self._probe_quietly()
            self.scopes.leave(scope)
            self._rewire()
            if scope.error and not error:  # Something inside the block swallowed it.
                raise scope.error

        return leave

    # Starts of the driver that no wrapper saw.

    def probe(self, where: Callable[[], Stack] | None = None, *, thorough: bool = False) -> None:
        """`where` gives the stack to blame; by default it is the running module's."""
        if STARTS_DRIVER in self.frozen.by or self._thread.busy:
            return
        if self.driver.started(thorough=thorough):
            stack = where() if where else running_module(capture(), self.traced_files)
            self._safely(self._unseen_start, stack)

    def trace(self, files: frozenset[str]) -> None:
        from cuda_init_guard._watch import lines

        self.traced_files = files
        lines.trace(files, lambda where: self.probe(where, thorough=True))

    def _probe_quietly(self) -> None:
        """For places that cannot take an exception. The finding is recorded all the same."""
        try:
            self.probe(thorough=True)
        except EarlyCudaInitError:
            return

    def _unseen_start(self, stack: Stack) -> None:
        touch = self._new_touch("cuInit", _DRIVER_START, stack)
        self.frozen.add(touch)
        try:
            self._judge(touch, [])
        finally:
            self._rewire()

    # Calls into torch.

    def around(self, call: Call, function: Any, args: Any, kwargs: Any) -> Any:
        if self._thread.busy:
            return function(*args, **kwargs)
        self.probe(thorough=True)
        touch, notes = self._safely(self._touched, call, args, kwargs, capture()) or (None, [])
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
            self.probe(thorough=True)
            self._safely(self._touched, call, (), {}, capture(caller))

    def tested(self, call: Call, caller: FrameType) -> None:
        if not self._thread.busy:
            self._safely(self._tested, call, caller)

    def _tested(self, call: Call, caller: FrameType) -> None:
        from cuda_init_guard._watch.uncalled import is_forgotten_call

        stack = capture(caller)
        if origin(stack[-1]) in (USER, LIBRARY) and is_forgotten_call(caller, call.name):
            touch = Touch(call.path, (), stack, self._environment.values)
            self.recorder.record([Incident("uncalled-probe", touch)], self.scopes.current())

    def _new_touch(self, call: str, effects: Effects, stack: Stack) -> Touch:
        first = bool(self._first[:1]) and self._take_first()
        return Touch(call, effects, stack, self._environment.values, first)

    def _take_first(self) -> bool:
        try:
            return self._first.pop()
        except IndexError:
            return False

    def _touched(
        self, call: Call, args: Any, kwargs: Any, stack: Stack
    ) -> tuple[Touch | None, list[str]]:
        """Returns the touch, and the notes for an error that the call may now raise."""
        assert self.torch
        if not (effects := call.effects_now(self.torch.version, args, kwargs)):
            return None, []
        if not self.torch.count_is_cached:  # cache_clear() thaws it.
            self.frozen.by.pop(CACHES_COUNT, None)
        touch = self._new_touch(call.path, effects, stack)
        writes, initialized = self._environment.writes, self.torch.initialized
        consequences = self.frozen.consequences(touch, initialized, writes) if call.asks else []
        self._judge(touch, consequences)
        self.frozen.add(touch)
        self._rewire()
        return touch, [self.recorder.pointer(incident) for incident in consequences]

    def _judge(self, touch: Touch, consequences: list[Incident]) -> None:
        self.window.notice(touch.stack)
        scope = self.scopes.current()
        forbidden = scope is not None and scope.reason is None
        if forbidden or self.window.is_early(touch.stack):
            when = "inside forbid()" if forbidden else self.window.when
            consequences = [*consequences, Incident(early_rule(touch.effects), touch, detail=when)]
        elif self.window.until == "imports" and not only_counts(touch.effects):
            self.window.close()
        self.recorder.record(consequences, scope)

    def _returned(self, touch: Touch, result: object) -> None:
        if STARTS_DRIVER not in self.frozen.by:
            # Where NVML cannot answer (MIG), counting falls back on the driver.
            if self.driver.started() and self.driver.has_devices:
                touch.effects += _DRIVER_START
                self.frozen.add(touch)
                self._judge(touch, [])
        elif result is False and self.frozen.bad_fork is not None and self.driver.has_devices:
            # The parent started the driver behind torch's back, and this child now sees no GPU.
            self.recorder.record(self.frozen.fork_incident(touch), self.scopes.current())
        if INITIALIZES_TORCH in touch.effects and self.frozen.is_stale(touch.devices):
            self._outlived_stale_list = True  # It is reported, and no error is left to annotate.
        self._rewire()
