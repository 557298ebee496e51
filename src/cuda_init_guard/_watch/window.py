"""Decides whether a touch is early, for each form of `until`."""

from __future__ import annotations

import sys
import time
from _thread import get_ident
from itertools import takewhile

from cuda_init_guard._model.touch import BEFORE_READY, BEFORE_TARGET, IMPORTING, When
from cuda_init_guard._system.frames import (
    MAIN_MODULES,
    STDLIB,
    USER,
    capture,
    is_import_machinery,
    is_importing,
    origin,
)
from cuda_init_guard._watch import namespace_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from cuda_init_guard._system.frames import Stack
    from cuda_init_guard._watch import ImportWatch


_PAUSE = 0.01  # Twice the interval at which Python switches threads.
_PHASES = {"imports": IMPORTING, "ready": BEFORE_READY}


class Window:
    """The time before the engine's initialisation. It closes once, and never opens again."""

    def __init__(self, imports: ImportWatch, closing: Callable[[], None]) -> None:
        self.open = True
        self.until = "imports"
        self.phase = ""  # Where somebody else closes the window, and `until` does not say when.
        self._imports = imports
        self._closing = closing
        self._inherited: Stack = []
        self._module, self._path = "", [""]
        self._unhook: Callable[[], None] | None = None

    def aim(self, until: str) -> None:
        if until != self.until:
            self.release()
            self.until = until
            module, _, function = until.partition(":")
            self._module, self._path = module if function else "", function.split(".")
        self.hook_target()

    def why_early(self, stack: Stack) -> When | None:
        if not self._is_early(stack):
            return None
        phase = self.phase or _PHASES.get(self.until)
        return When(phase) if phase else When(BEFORE_TARGET, self.until)

    def _is_early(self, stack: Stack) -> bool:
        return self.open and (self.until != "imports" or is_importing(self._own_part(stack)))

    def _own_part(self, stack: Stack) -> Stack:
        depth = len(self._inherited)
        return stack[depth:] if stack[:depth] == self._inherited else stack

    def is_deferred(self, stack: Stack) -> bool:
        """The outermost import stands in a function of the user's: the very fix that we advise."""
        before = list(takewhile(lambda f: not is_import_machinery(f), self._own_part(stack)))
        callers = [frame for frame in before if origin(frame) != STDLIB]
        if self.until != "imports" or not callers or origin(caller := callers[-1]) != USER:
            return False
        is_function = caller.function != "<module>" and not caller.is_class_body
        return is_function and all(frame.function != "__getattr__" for frame in callers)

    def with_importer(self, stack: Stack) -> Stack:
        """A thread that works for an import is part of it, and its stack carries on that one's."""
        if not self.open or is_importing(stack):
            return stack
        me = get_ident()
        for thread, older in self._imports.under_way.copy().items():
            importer = _stack_of(thread) if thread != me else []
            if is_importing(importer) and (me not in older or _waits_for(stack, importer, thread)):
                return [*importer, *stack]
        return stack

    @property
    def others_are_importing(self) -> bool:
        return bool(self._imports.under_way.keys() - {get_ident()})

    def forked(self) -> None:
        """A child that an import forks to ask its question safely is not part of the import."""
        for thread in self._imports.under_way.keys() - {get_ident()}:
            del self._imports.under_way[thread]
        stack = capture() if self.open else []
        depths = [depth for depth, frame in enumerate(stack, 1) if is_import_machinery(frame)]
        self._inherited = stack[: max(depths, default=0)]

    def close(self) -> None:
        if self.open:
            self.release()
            self._closing()

    def release(self) -> None:
        unhook, self._unhook = self._unhook, None
        if unhook:
            unhook()

    def notice(self, stack: Stack) -> None:
        """Catches a target that runs before its own module has finished loading."""
        if self._module and self.open:
            self.hook_target()
            name = self._path[-1]
            if self._unhook and any(f.module == self._module and f.function == name for f in stack):
                self._close_if_running()

    def _close_if_running(self) -> None:
        function = self._resolve()[2]
        code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not code:
            frame = frame.f_back
        if frame:
            self.close()

    def hook_target(self) -> None:
        """Hooks the function that `until` names, if it exists by now. Never imports it."""
        if not self._module or not self.open or self._unhook:
            return
        if self._module == "__main__":
            self._profile_main()
        elif (target := self._resolve())[2]:
            self._wrap(*target)

    def _resolve(self) -> tuple[Any, str, Any]:
        """(owner, name, function), without running a `__getattr__` or a descriptor."""
        owner: Any = None
        value: Any = sys.modules.get(self._module)
        name = ""
        for name in self._path:
            owner, value = value, _static_attribute(value, name)
        if isinstance(value, type):
            owner, name, value = value, "__init__", _static_attribute(value, "__init__")
        function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        return owner, name, function if callable(function) else None

    def _wrap(self, owner: Any, name: str, function: Any) -> None:
        from contextlib import nullcontext

        from cuda_init_guard._system.decorate import within

        def entered() -> nullcontext[None]:
            self.close()
            return nullcontext()

        found = _static_attribute(owner, name)
        inherited = name not in vars(owner)
        wrapper = within(entered, function)
        replacement = wrapper if found is function else type(found)(wrapper)

        def unhook() -> None:
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if inherited else setattr(owner, name, found)

        self._unhook = unhook
        setattr(owner, name, replacement)

    def _profile_main(self) -> None:
        """No import ends between a script's `def` and its call, so there is no time to wrap it."""
        name, qualified = self._path[-1], ".".join(self._path)

        def profile(frame: FrameType, event: str, _argument: object) -> None:
            code = frame.f_code
            if event == "call" and code.co_name in (name, "__init__") and code.co_flags & 1:
                # Flag 1 tells a function from a class body. Python 3.10 has no co_qualname.
                actual = getattr(code, "co_qualname", qualified)
                in_main = frame.f_globals.get("__name__") in MAIN_MODULES
                wanted = (qualified, f"{qualified}.__init__")
                if in_main and actual in wanted and (code.co_name == name or actual != qualified):
                    self.close()

        previous = sys.getprofile()
        self._unhook = lambda: sys.setprofile(previous) if sys.getprofile() is profile else None
        sys.setprofile(profile)


def _stack_of(thread: int) -> Stack:
    frame = sys._current_frames().get(thread)
    return capture(frame) if frame else []


def _waits_for(stack: Stack, importer: Stack, thread: int) -> bool:
    """An older thread runs the importing module's code, or that module is standing still."""
    loading = {frame.file for frame in importer if frame.function == "<module>"} - {
        importer[0].file
    }
    if any(frame.file in loading for frame in stack):
        return True
    time.sleep(_PAUSE)  # It may have handed the work over, and not begun to wait yet.
    importer[:] = _stack_of(thread)
    time.sleep(_PAUSE)
    is_still = is_importing(importer) and importer == _stack_of(thread)
    return is_still and not is_import_machinery(importer[-1])


def _static_attribute(owner: object, name: str) -> Any:
    if isinstance(owner, type):
        return next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), None)
    return namespace_of(owner).get(name)
