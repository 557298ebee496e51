"""Hooks on Python itself. The one on imports stands here, since every armed start loads it.

It reports where each module's code starts and ends, without adding a frame to any import.
An extra frame would show in tracebacks and shift every `warnings.warn(stacklevel=2)`. So two of
importlib's helpers are replaced instead: the lock around each `import` statement, which sees
every loader, and the call that runs a module, which also sees `loader.exec_module(module)`.
"""

import _imp
import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_bootstrap: "Any" = sys.modules["_frozen_importlib"]
_HELPERS = ("_ModuleLockManager", "_call_with_frames_removed")
_LATER_HELPERS = ("_HierarchicalLockManager",)  # From Python 3.15 on, for submodules.
_AWAITED = ("ctypes", "_posixsubprocess")  # Of the standard library, only these are reported.


def _is_watched(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in sys.stdlib_module_names and package != "cuda_init_guard"


class ImportWatch:
    """Calls `before(name, is_native)` and `after(name, file)`; `file` is empty for no module."""

    def __init__(
        self, before: "Callable[[str, bool], None]", after: "Callable[[str, str], None]"
    ) -> None:
        self._before = before
        self._after = after
        self._originals: dict[str, Any] = {}
        # Thread -> the threads that already ran when its outermost import began.
        self.under_way: dict[int, set[int]] = {}

    @property
    def installed(self) -> bool:
        return bool(self._originals)

    @property
    def was_undone(self) -> bool:
        """Whether somebody has put importlib's own helpers back."""
        return any(getattr(_bootstrap, name) is old for name, old in self._originals.items())

    def install(self) -> bool:
        if all(hasattr(_bootstrap, name) for name in _HELPERS):
            names = [name for name in (*_HELPERS, *_LATER_HELPERS) if hasattr(_bootstrap, name)]
            self._originals = originals = {name: getattr(_bootstrap, name) for name in names}
            ours: dict[str, Any] = {
                n: self._lock_manager(originals[n]) for n in names if "Lock" in n
            }
            ours["_call_with_frames_removed"] = self._module_runner()
            vars(_bootstrap).update(ours)
        return self.installed

    def remove(self) -> None:
        vars(_bootstrap).update(self._originals)
        self._originals = {}

    def _lock_manager(self, original: "Any") -> type:
        watch = self

        class _ModuleLockManager:
            """Stands in for importlib's class of this name."""

            def __init__(self, name: str) -> None:
                self._name = name
                self._lock = original(name)
                self._watched = _is_watched(name)
                self._outermost = self._watched and get_ident() not in watch.under_way

            def __enter__(self) -> None:
                if self._watched:
                    watch._before(self._name, False)
                older = set(sys._current_frames()) if self._outermost else None
                thread = get_ident()
                # Last, so that no signal handler can raise with the lock taken.
                self._lock.__enter__()
                if older is not None:
                    watch.under_way[thread] = older

            def __exit__(self, *error: object) -> None:
                self._lock.__exit__(*error)
                if self._outermost:
                    watch.under_way.pop(get_ident(), None)
                if watch.installed and (self._watched or self._name in _AWAITED):
                    file = namespace_of(sys.modules.get(self._name)).get("__file__")
                    watch._after(self._name, file if isinstance(file, str) else "")

        return _ModuleLockManager

    def _module_runner(self) -> "Any":
        entering, leaving = self._entering, self._leaving

        def _call_with_frames_removed(function: "Any", *args: "Any", **kwargs: "Any") -> "Any":
            module = entering(function, args)
            try:
                return function(*args, **kwargs)
            finally:
                if module:
                    leaving(*module)

        # The interpreter knows importlib's frames by their file name, and trims them.
        runner: Any = _call_with_frames_removed
        file = self._originals["_call_with_frames_removed"].__code__.co_filename
        code = runner.__code__.replace(co_filename=file)
        return type(runner)(code, vars(_bootstrap), None, None, runner.__closure__)

    def _entering(self, function: "Any", args: "tuple[Any, ...]") -> tuple[str, str] | None:
        if function is exec:
            name, file = args[1].get("__name__"), getattr(args[0], "co_filename", "")
        elif function is _imp.create_dynamic:
            name, file = args[0].name, args[0].origin
        elif function is _imp.exec_dynamic:
            name, file = (namespace_of(args[0]).get(key) for key in ("__name__", "__file__"))
        else:
            return None
        if not isinstance(name, str) or not _is_watched(name):
            return None
        self._before(name, function is not exec)
        return name, str(file)

    def _leaving(self, name: str, file: str) -> None:
        if self.installed:
            self._after(name, file)


def native_module_loading(frame: "Any") -> tuple[str, str] | None:
    """(name, file) of the extension whose own code `frame`, if it is importlib's, is running."""
    if frame.f_code.co_name != "_call_with_frames_removed":
        return None
    module: tuple[str, str] | None = frame.f_locals.get("module")
    return module


def namespace_of(module: object) -> "dict[str, Any]":
    """A module's globals. Ordinary attribute access would load a lazy module."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}
