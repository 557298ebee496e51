"""The variables that CUDA or torch reads once, and when.

tests/rules/test_read_once.py holds each row to torch or to NVIDIA's driver.
"""

from collections.abc import Callable
from typing import NamedTuple

from cuda_init_guard._model.history import IMPORTS_TORCH
from cuda_init_guard._model.touch import INITIALIZES_TORCH, STARTS_DRIVER


def _whole(value: str) -> object:
    return value


def _allocator_keys(value: str) -> dict[str, str]:
    pairs = (option.partition(":") for option in value.replace(" ", "").split(","))
    return {key: setting for key, _, setting in pairs if key}


def _backend(value: str) -> object:
    return _allocator_keys(value).get("backend", "native")


def _other_keys(value: str) -> object:
    return _allocator_keys(value) | {"backend": ""}


class ReadOnce(NamedTuple):
    """`part` gives what is read at that `moment`, in torch from version `since` on."""

    variable: str
    moment: str
    part: Callable[[str], object] = _whole
    since: tuple[int, int] = (0, 0)


READ_ONCE = (
    ReadOnce("PYTORCH_CUDA_ALLOC_CONF", IMPORTS_TORCH, _backend),
    ReadOnce("PYTORCH_CUDA_ALLOC_CONF", INITIALIZES_TORCH, _other_keys),
    ReadOnce("PYTORCH_ALLOC_CONF", IMPORTS_TORCH, _backend, since=(2, 13)),
    ReadOnce("PYTORCH_ALLOC_CONF", INITIALIZES_TORCH, _other_keys, since=(2, 13)),
    ReadOnce("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", IMPORTS_TORCH),
    ReadOnce("TORCH_LINALG_PREFER_CUSOLVER", IMPORTS_TORCH),
    ReadOnce("CUDA_MODULE_LOADING", STARTS_DRIVER),
    # cuInit reads it. Whether a context reads it again cannot be measured without a GPU.
    ReadOnce("CUDA_DEVICE_MAX_CONNECTIONS", STARTS_DRIVER),
    ReadOnce("CUDA_MPS_PIPE_DIRECTORY", STARTS_DRIVER),
    ReadOnce("CUDA_FORCE_PTX_JIT", STARTS_DRIVER),
)
