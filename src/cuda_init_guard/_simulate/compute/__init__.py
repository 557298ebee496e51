"""Makes a CUDA build of torch compute. This file puts Python functions in place of its kernels."""

import ctypes
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

# Imported only once torch has loaded, and never the reason that it loads.
torch: Any = sys.modules["torch"]
Kernel = Callable[..., Any]
_frames = torch._C._dynamo.eval_frame


def operator(name: str) -> Any:
    """Such as "aten::add.Tensor"."""
    namespace, _, name = name.partition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def exists(name: str) -> bool:
    return bool(torch._C._dispatch_has_kernel(name))


def wrap(owner: Any, name: str, wrapper: Kernel) -> None:
    """From now on `owner.name(...)` calls `wrapper(original, ...)`."""
    original = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wraps(original)(wrapped))


def replace(namespace: str, kernels: Iterable[tuple[str, str, Kernel]]) -> Any:
    """Takes (name, dispatch key, kernel). The result's reset() brings the real kernels back."""
    # torch.library refuses an operator that torch itself has replaced from Python.
    library = torch._C._dispatch_library("IMPL", namespace, "", __file__, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, key, kernel in kernels:
            library.impl(name.partition("::")[2], key, hidden_from_dynamo(kernel))
    # Freed at exit, it would take the kernels away from threads that still run.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def hidden_from_dynamo(kernel: Kernel) -> Kernel:
    """After a graph break, Dynamo compiles every Python frame that it meets."""

    def run(*args: Any, **kwargs: Any) -> Any:
        compiler = _frames.set_eval_frame(None)
        try:
            return kernel(*args, **kwargs)
        finally:
            _frames.set_eval_frame(compiler)

    return run


_code = hidden_from_dynamo(print).__code__
if hasattr(_frames, "set_code_exec_strategy"):
    _skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(_code, _frames._FrameExecStrategy(_skip, _skip))
else:
    _frames.skip_code(_code)
