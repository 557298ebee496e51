"""Waits for the first CUDA tensor, so that a program that makes none pays nothing."""

import threading
from functools import partial
from typing import Any

from cuda_init_guard._simulate.compute import groups, kernels

# Every other way to make a tensor begins with one of these.
_ALLOCATORS = ("aten::empty.memory_format", "aten::empty_strided")
_INDICES = ("aten::tril_indices", "aten::triu_indices")

_lock = threading.RLock()
_computing = threading.Event()
_tripwires: list[Any] = []


def loaded(module: str) -> None:
    with _lock:
        if module == "torch":
            groups.install()
            kernels.replace("aten", [(name, "CUDA", partial(_indices, name)) for name in _INDICES])
            first = [(name, "CUDA", partial(_first_tensor, name)) for name in _ALLOCATORS]
            _tripwires.append(kernels.replace("aten", first))
        elif _computing.is_set():
            _replace_operators()


def _replace_operators() -> None:
    from cuda_init_guard._simulate.compute import operators

    operators.install()
    _computing.set()


def _first_tensor(name: str, *args: Any, **kwargs: Any) -> Any:
    with _lock:
        _replace_operators()
        while _tripwires:
            _tripwires.pop().reset()
    return kernels.operator(name)(*args, **kwargs)


def _indices(name: str, *args: Any, device: Any, **kwargs: Any) -> Any:
    return kernels.operator(name)(*args, device="cpu", **kwargs).to(device)
