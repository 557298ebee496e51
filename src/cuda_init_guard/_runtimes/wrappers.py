"""Puts wrappers on a library's functions, and takes them off again."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any, Protocol

import wrapt

from cuda_init_guard._runtimes.table import Call, Library, globals_of
from cuda_init_guard._system.frames import Stack
from cuda_init_guard._watch.imports import namespace_of


class Observer(Protocol):
    """Whoever is told of the calls."""

    def around(self, call: Call, function: Any, args: Any, kwargs: Any) -> Any: ...
    def tripped(self, call: Call, caller: FrameType | None) -> None: ...
    def tested(self, call: Call, caller: FrameType) -> None: ...
    def touched(self, call: Call, args: Any, kwargs: Any, stack: Stack) -> object: ...


class Remarks(Protocol):
    """Whoever is told of what cannot be watched."""

    def note(self, text: str) -> None: ...
    def gap(self, text: str) -> None: ...


class _Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """Pickles and copies as a function does: by name, and as itself."""

    _self_path = ""
    _self_tested: Callable[[FrameType], None] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # cloudpickle would copy by value a function that its module does not hold.
        pickling = sys._getframe(1).f_code.co_name == "reducer_override"
        return _Wrapper if pickling else self.__wrapped__.__class__

    def __reduce_ex__(self, _protocol: object) -> Any:
        module, _, name = self._self_path.rpartition(".")
        if globals_of(self.__module__).get(name) is self:
            return name
        # An alias that outlived the window: the module holds the original again.
        from pkgutil import resolve_name

        return resolve_name, (f"{module}:{name}",)

    def __copy__(self) -> "_Wrapper":
        return self

    def __deepcopy__(self, _memo: object) -> "_Wrapper":
        return self

    def __bool__(self) -> bool:
        if self._self_tested:
            self._self_tested(sys._getframe(1))
        return True


class _Patch:
    """One function's name, which holds either the function or its wrapper."""

    def __init__(self, path: str, original: Any, handler: Any, holders: tuple[str, ...]) -> None:
        module, _, self._name = path.rpartition(".")
        self._namespace = globals_of(module)
        self._holders = holders
        self.original = original
        self.wrapper = _Wrapper(original, handler)
        self.wrapper._self_path = path
        self.on = False
        self.needed = False  # It has been on since the last check.
        self.unwrapped = False  # Somebody else took it off.
        self._placed = False
        self._references = 0  # To the original, when it was last known to have no new alias.

    @property
    def held(self) -> Any:
        return self._namespace.get(self._name)

    def switch(self, on: bool) -> None:
        """Leaves alone a name that holds anything else, such as a test's mock."""
        self.unwrapped |= self._placed and self.held is self.original
        if self.held is self.original and (on or not self._references):
            # A search takes milliseconds, so it waits for a sign that there is something to find.
            if self._references not in (0, sys.getrefcount(self.original)):
                _rebind_aliases(self.original, self.wrapper)
            self._references = sys.getrefcount(self.original)
        self._swap(*((self.original, self.wrapper) if on else (self.wrapper, self.original)))
        self.on, self._placed = on, on and self.held is self.wrapper
        self.needed |= on

    def _swap(self, old: object, new: object) -> None:
        for namespace in (self._namespace, *map(globals_of, self._holders)):
            if namespace.get(self._name) is old:
                namespace[self._name] = new


def _rebind_aliases(original: object, wrapper: object) -> None:
    """pickle refuses a function whose name holds another object, so its aliases must follow."""
    for namespace in map(namespace_of, list(sys.modules.values())):
        for name in [name for name, held in namespace.copy().items() if held is original]:
            namespace[name] = wrapper


class Wrappers:
    """The wrappers and tripwires of one library."""

    def __init__(self, library: Library, observer: Observer, remarks: Remarks) -> None:
        self.library = library
        self._observer, self._remarks = observer, remarks
        self._waiting = {call.module for call in library.calls.values()}
        self._specs: dict[str, object] = {}  # Of the wrapped modules. A reload makes a new one.
        self._wrappers: list[tuple[Call, _Patch]] = []
        self._tripwires: list[_Patch] = []
        self._wanted: Callable[[Call], bool] = lambda call: False
        self._tripwires_on = False
        if library.problem:
            remarks.gap(library.problem)

    def loaded(self, module: str, where: Callable[[], Stack]) -> None:
        """One of the library's modules has just finished loading."""
        self._wrap(module)
        if call := self.library.call_made_by_loading(module):
            self._observer.touched(call, (), {}, where())

    def wrap_loaded_modules(self) -> None:
        for module in sorted(self._waiting):
            spec = globals_of(module).get("__spec__")
            unfinished = getattr(spec, "_initializing", False) and module != self.library.anchor
            if module in sys.modules and not unfinished:
                self._wrap(module)

    def switch(self, wanted: Callable[[Call], bool], tripwires: bool) -> None:
        """Leaves on the wrappers of the calls that are `wanted`, and takes the others off."""
        self._wanted = wanted
        for call, patch in list(self._wrappers):
            patch.switch(wanted(call))
        self._tripwires_on = tripwires
        for patch in self._tripwires:
            patch.switch(tripwires)

    def add(self, calls: Iterable[Call]) -> None:
        """Watches further calls, where the library has them and its table does not."""
        new = {call.path: call for call in calls if call.path not in self.library.calls}
        self.library.calls = {**self.library.calls, **new}
        for call in new.values():
            if call.module in self._waiting or call.module not in sys.modules:
                self._waiting.add(call.module)
            elif call.name in globals_of(call.module):
                self._specs.setdefault(call.module, globals_of(call.module).get("__spec__"))
                self._patch(call)

    def check(self) -> None:
        """Gives a gap for each function that was replaced by one whose touches are not seen."""
        for call, patch in {call.path: (call, patch) for call, patch in self._wrappers}.values():
            patch.switch(patch.on)
            if patch.needed and call.effects and not call.shield_only and self._hides(patch):
                self._remarks.gap(f"{call.path} was replaced, so a touch may have gone unseen.")
            patch.needed, patch.unwrapped = patch.on, False

    def _hides(self, patch: _Patch) -> bool:
        held = patch.original if patch.unwrapped else patch.held
        if held is patch.wrapper or (held is patch.original and not patch.unwrapped):
            return False
        from cuda_init_guard._runtimes.replacements import is_inert, within_reach

        # A tripwire sees these even where they are called bare.
        anchor, tripwires = self.library.anchor, self.library.tripwires
        tripped = {f"{anchor}.{name}" for names in tripwires.values() for name in names}
        seen = {id(p.original) for call, p in self._wrappers if call.path in tripped}
        reach = within_reach(held)
        return not is_inert(held) and not any(type(v) is _Wrapper or id(v) in seen for v in reach)

    def _wrap(self, module: str) -> None:
        spec = globals_of(module).get("__spec__")
        if module not in self._waiting and self._specs.get(module, spec) is spec:
            return
        self._waiting.discard(module)
        self._specs[module] = spec
        self.library.loaded(module)
        for call in self.library.calls.values():
            if call.module == module:
                self._patch(call)
        if module == self.library.anchor:
            self._lay_tripwires(module)
            self.library.wrapped()

    def _patch(self, call: Call) -> None:
        if call.shield_only and call.name not in globals_of(call.module):
            return
        if found := self._find(call.path, call.required):
            patch = _Patch(
                call.path, found, partial(self._around, call), self.library.alias_holders
            )
            if call.probe:
                patch.wrapper._self_tested = partial(self._observer.tested, call)
            del found  # The patch counts the references to it.
            patch.switch(self._wanted(call))
            self._wrappers.append((call, patch))

    def _find(self, path: str, required: bool) -> Any:
        module, _, name = path.rpartition(".")
        found = globals_of(module).get(name)
        if not callable(found):
            remark = self._remarks.gap if required else self._remarks.note
            remark(f"{self.library.title} has no {path}, so calls of it could not be watched.")
            return None
        # A mock may have put back the wrapper of an earlier install().
        return found.__wrapped__ if type(found) is _Wrapper else found

    def _lay_tripwires(self, module: str) -> None:
        for name, callers in self.library.tripwires.items():
            if found := self._find(path := f"{module}.{name}", required=False):
                calls = {caller: self.library.calls[f"{module}.{caller}"] for caller in callers}
                trip = partial(self._trip, globals_of(module), calls)
                patch = _Patch(path, found, trip, self.library.alias_holders)
                patch.switch(self._tripwires_on)
                self._tripwires.append(patch)

    def _around(self, call: Call, function: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
        if (call.effects or call.refuses_fork) and (self._tripwires_on or self._wanted(call)):
            return self._observer.around(call, function, args, kwargs)
        return function(*args, **kwargs)

    def _trip(
        self, home: object, calls: dict[str, Call], function: Any, _: Any, args: Any, kwargs: Any
    ) -> Any:
        frame = sys._getframe(1)
        if frame.f_globals.get("__name__") == "wrapt.wrappers" and frame.f_back:
            frame = frame.f_back  # wrapt without its C extension.
        name = frame.f_code.co_name
        if self._tripwires_on and frame.f_globals is home and name in calls:
            self._observer.tripped(calls[name], frame.f_back)
        return function(*args, **kwargs)
