"""Puts wrappers on torch's functions, and takes them off again."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Protocol

import wrapt

from cuda_init_guard._settings import CARDS_VARIABLE
from cuda_init_guard._watch.effects import OLDEST, TRIPWIRES, Call, calls_for, parse_version
from cuda_init_guard._watch.imports import namespace_of

# These bind watched functions by name while torch.cuda loads.
_ALIAS_HOLDERS = ("torch.cuda.random", "torch.cuda.memory")


def _globals(module: str) -> dict[str, Any]:
    """torch.backends.cudnn replaces itself with a proxy, which keeps the module in `m`."""
    namespace = namespace_of(sys.modules.get(module))
    return vars(namespace["m"]) if isinstance(namespace.get("m"), ModuleType) else namespace


class Observer(Protocol):
    def around(self, call: Call, function: Any, args: Any, kwargs: Any) -> Any: ...
    def tripped(self, call: Call, caller: FrameType | None) -> None: ...
    def tested(self, call: Call, caller: FrameType) -> None: ...
    def cannot_see(self, text: str, *, gap: bool) -> None: ...


class _Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """Pickles and copies as a function does: by name, and as itself."""

    _self_path = ""
    _self_tested: Callable[[FrameType], None] | None = None

    def __reduce_ex__(self, _protocol: object) -> Any:
        module, _, name = self._self_path.rpartition(".")
        if _globals(self.__module__).get(name) is self:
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
    def __init__(self, path: str, original: Any, handler: Any) -> None:
        self.module, _, self.name = path.rpartition(".")
        self.original = original
        self.wrapper = _Wrapper(original, handler)
        self.wrapper._self_path = path

    def switch(self, on: bool) -> None:
        """Leaves alone a name that holds anything else, such as a test's mock."""
        old, new = (self.original, self.wrapper) if on else (self.wrapper, self.original)
        for module in (self.module, *_ALIAS_HOLDERS):
            namespace = _globals(module)
            if namespace.get(self.name) is old:
                namespace[self.name] = new


class TorchWatch:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        build = _globals("torch.version")
        self.version_text = str(build.get("__version__", "unknown"))
        self.version = parse_version(self.version_text) or (99, 0)
        self.rocm = bool(build.get("hip"))
        self.gpu_build = self.rocm or bool(build.get("cuda"))
        self._cuda = _globals("torch.cuda")
        self._is_initialized = self._cuda.get("is_initialized", bool)
        self._cache_info = getattr(self._cuda.get("device_count"), "cache_info", None)
        self.calls = {call.path: call for call in calls_for(self.version)}
        self._waiting = {call.module for call in self.calls.values()}
        self._wrappers: list[_Patch] = []
        self._tripwires: list[_Patch] = []
        self._on = (False, False)
        if self.version < OLDEST:
            observer.cannot_see(f"torch {self.version_text} is older than 2.1.", gap=True)

    @property
    def initialized(self) -> bool:
        return bool(self._is_initialized())

    @property
    def count_is_cached(self) -> bool:
        return bool(self._cache_info and self._cache_info().currsize)

    def loaded(self, module: str) -> None:
        """Wraps the watched functions of a module that has just finished loading."""
        if module not in self._waiting:
            return
        self._waiting.discard(module)
        if not self.gpu_build and os.environ.get(CARDS_VARIABLE):
            from cuda_init_guard._simulate import cpu_torch

            cpu_torch.install(module)
        for call in self.calls.values():
            if call.module == module and (found := self._find(call.path, call.required)):
                patch = _Patch(call.path, found, partial(self._around, call))
                if call.probe:
                    patch.wrapper._self_tested = partial(self._observer.tested, call)
                patch.switch(self._on[0])
                self._wrappers.append(patch)
        if module == "torch.cuda":
            self._lay_tripwires()
            _hide_from_dynamo()

    def wrap_loaded_modules(self) -> None:
        for module in sorted(self._waiting):
            spec = _globals(module).get("__spec__")
            unfinished = getattr(spec, "_initializing", False) and module != "torch.cuda"
            if module in sys.modules and not unfinished:
                self.loaded(module)

    def switch(self, wrappers: bool, tripwires: bool) -> None:
        if (wrappers, tripwires) != self._on:
            self._on = wrappers, tripwires
            for patches, on in ((self._wrappers, wrappers), (self._tripwires, tripwires)):
                for patch in patches:
                    patch.switch(on)

    def call_hidden_by_build(self, module: str) -> Call | None:
        """With a toolkit present, cpp_extension calls is_available() on a CUDA build alone."""
        if module != "torch.utils.cpp_extension" or self.gpu_build:
            return None
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        found = home or shutil.which("nvcc") or os.path.exists("/usr/local/cuda")
        return self.calls["torch.cuda.is_available"] if found else None

    def _find(self, path: str, required: bool) -> Any:
        module, _, name = path.rpartition(".")
        found = _globals(module).get(name)
        if not callable(found):
            text = f"torch {self.version_text} has no {path}, so calls of it could not be watched."
            self._observer.cannot_see(text, gap=required)
            return None
        # A mock may have put back the wrapper of an earlier install().
        return found.__wrapped__ if type(found) is _Wrapper else found

    def _lay_tripwires(self) -> None:
        for name, callers in TRIPWIRES.items():
            if found := self._find(f"torch.cuda.{name}", required=False):
                calls = {caller: self.calls[f"torch.cuda.{caller}"] for caller in callers}
                patch = _Patch(f"torch.cuda.{name}", found, partial(self._trip, calls))
                patch.switch(self._on[1])
                self._tripwires.append(patch)

    def _around(self, call: Call, function: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
        if any(self._on) and call.effects:
            return self._observer.around(call, function, args, kwargs)
        return function(*args, **kwargs)

    def _trip(self, calls: dict[str, Call], function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        frame = sys._getframe(1)
        if frame.f_globals.get("__name__") == "wrapt.wrappers" and frame.f_back:
            frame = frame.f_back  # wrapt without its C extension.
        if self._on[1] and frame.f_globals is self._cuda and frame.f_code.co_name in calls:
            self._observer.tripped(calls[frame.f_code.co_name], frame.f_back)
        return function(*args, **kwargs)


def _hide_from_dynamo() -> None:
    """After a graph break Dynamo would compile the guard's frames. This imports no Dynamo."""
    frames: Any = getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for code in _own_code():
            frames.set_code_exec_strategy(code, strategy)
    elif hasattr(frames, "skip_code"):
        for code in _own_code():
            frames.skip_code(code)


def _own_code() -> Iterator[CodeType]:
    for name, module in list(sys.modules.items()):
        if name.startswith("cuda_init_guard."):
            for value in list(vars(module).values()):
                members = vars(value).values() if type(value) is type else [value]
                for member in members:
                    function = member.fget if type(member) is property else member
                    if type(function) is FunctionType and function.__module__ == name:
                        yield from _nested(function.__code__)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
