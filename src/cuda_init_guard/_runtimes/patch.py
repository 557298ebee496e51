"""One function's wrapper, and the names that hold it."""

import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, MethodType
from typing import Any

import wrapt

from cuda_init_guard._runtimes import globals_of
from cuda_init_guard._watch import namespace_of


class Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """Pickles and copies as a function does: by name, and as itself."""

    _self_path = ""
    _self_static = False
    _self_tested: Callable[[FrameType], None] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # cloudpickle would copy by value a function that its module does not hold.
        pickling = sys._getframe(1).f_code.co_name == "reducer_override"
        return Wrapper if pickling else self.__wrapped__.__class__

    def __reduce_ex__(self, _protocol: object) -> Any:
        name = self._self_path.rpartition(".")[2]
        if globals_of(getattr(self, "__module__", "")).get(name) is self:
            return name
        # An alias that outlived the window: the module holds the original again.
        from pkgutil import resolve_name

        return resolve_name, (self._self_path,)

    def __get__(self, instance: object, _owner: object = None) -> Any:
        return self if instance is None or self._self_static else MethodType(self, instance)

    def __copy__(self) -> "Wrapper":
        return self

    def __deepcopy__(self, _memo: object) -> "Wrapper":
        return self

    def __bool__(self) -> bool:
        if self._self_tested:
            self._self_tested(sys._getframe(1))
        return True


class Members:
    """A class's attributes as a namespace. Putting back an inherited one leaves no copy of it."""

    def __init__(self, owner: type) -> None:
        self._owner = owner

    def get(self, name: str, skip: int = 0) -> Any:
        return next((vars(k)[name] for k in self._owner.__mro__[skip:] if name in vars(k)), None)

    def __setitem__(self, name: str, value: object) -> None:
        if value is self.get(name, skip=1):
            delattr(self._owner, name)
        else:
            setattr(self._owner, name, value)


Namespace = dict[str, Any] | Members


class Patch:
    """One function's name and aliases, which hold either the function or its wrapper."""

    def __init__(
        self, path: str, home: Namespace, name: str, handler: Any, holders: tuple[str, ...]
    ) -> None:
        self._home, self._name, self._holders = home, name, holders
        self._aliases: list[tuple[Namespace, str]] = []
        # A mock may have put back the wrapper of an earlier install().
        self.original: Any = self.held.__wrapped__ if type(self.held) is Wrapper else self.held
        static = type(self.original) is staticmethod
        self.wrapper = Wrapper(
            self.original.__get__(None, object) if static else self.original, handler
        )
        self.wrapper._self_path = path
        self.wrapper._self_static = static or type(self.original) is BuiltinFunctionType
        self.on = False
        self.needed = False  # It has been on since the last check.
        self.unwrapped = False  # Somebody else took it off.
        self._placed = False
        self._references = 0  # To the original, when its aliases were last looked for.

    @property
    def held(self) -> Any:
        return self._home.get(self._name)

    def switch(self, on: bool) -> None:
        """Leaves alone a name that holds anything else, such as a test's mock."""
        if self.held is self.original:
            self.unwrapped |= self._placed
            if on or not self._references:
                self._find_aliases()
        old, new = (self.original, self.wrapper) if on else (self.wrapper, self.original)
        if self.held is old or on != self.on:
            holders = [(globals_of(module), self._name) for module in self._holders]
            for namespace, name in [(self._home, self._name), *holders, *self._aliases]:
                if namespace.get(name) is old:
                    namespace[name] = new
        self.on, self._placed = on, on and self.held is self.wrapper
        self.needed |= on

    def _find_aliases(self) -> None:
        """pickle refuses a function whose name holds another object, so its aliases must follow."""
        # A search takes milliseconds, so it waits for a sign that there is something to find.
        if self._references not in (0, sys.getrefcount(self.original)):
            self._aliases = [
                (namespace, name)
                for namespace in map(namespace_of, list(sys.modules.values()))
                for name, held in namespace.copy().items()
                if held is self.original
            ]
        self._references = sys.getrefcount(self.original)
