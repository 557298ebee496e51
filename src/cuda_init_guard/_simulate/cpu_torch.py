"""Answers a CPU-only torch's device queries in Python, from the stand-in driver."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType, SimpleNamespace
from typing import Any

from cuda_init_guard import stateless

_ERRORS = {
    3: "CUDA driver initialization failed, you might not have a CUDA gpu.",
    100: "No CUDA GPUs are available",
    101: "CUDA error: invalid device ordinal",
}
_BAD_FORK = (
    "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must "
    "use the 'spawn' start method"
)
_ATTRIBUTES = {
    "major": 75,
    "minor": 76,
    "multi_processor_count": 16,
    "max_threads_per_multi_processor": 39,
    "warp_size": 10,
    "L2_cache_size": 38,
    "shared_memory_per_block": 8,
    "shared_memory_per_block_optin": 97,
    "shared_memory_per_multiprocessor": 81,
    "regs_per_multiprocessor": 82,
}
# Frames that pass a question on. The frame beyond them is the one that asks.
_RELAYS = ("cuda_init_guard.", "wrapt.", "torch.cuda.", "torch.accelerator.", "torch._utils.")


class _Gpus:
    """Keeps the state that a CUDA build keeps, so that it fails as one does."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._touched = self._bad_fork = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "_bad_fork", self._touched))
        self._count: int | None = None
        self._initialized = False
        self._current = 0

    def _check(self, status: int) -> None:
        if status:
            raise RuntimeError(_ERRORS.get(status, f"CUDA error {status} from the simulated GPUs"))

    def _driver_count(self) -> int:
        self._touched = True
        if self._count is None:
            count = ctypes.c_int()
            self._driver.cudaGetDeviceCount(ctypes.byref(count))
            self._count = count.value
        return self._count

    def device_count(self) -> int:
        return self._driver_count() if self._initialized else stateless.device_count()

    def is_available(self) -> bool:
        by_nvml = os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1"
        return (self.device_count() if by_nvml else self._driver_count()) > 0

    def is_initialized(self) -> bool:
        return self._initialized and not self._bad_fork

    def lazy_init(self) -> None:
        if self._bad_fork:
            raise RuntimeError(_BAD_FORK)
        self._driver_count()
        self._check(self._driver.cuInit(0))
        self._initialized = True

    def current_device(self) -> int:
        self.lazy_init()
        return self._current

    def set_device(self, index: int) -> None:
        self.lazy_init()
        self._check(self._driver.cudaSetDevice(index))
        self._current = index

    def exchange_device(self, index: int) -> int:
        if index < 0:
            return -1
        previous = self.current_device()
        self.set_device(index)
        return previous

    def properties(self, index: int) -> SimpleNamespace:
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        self._check(self._driver.cuDeviceGetName(name, 256, index))
        self._driver.cuDeviceTotalMem_v2(ctypes.byref(memory), index)
        fields: dict[str, Any] = {"name": name.value.decode(), "total_memory": memory.value}
        for field, attribute in _ATTRIBUTES.items():
            value = ctypes.c_int()
            self._driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, index)
            fields[field] = value.value
        return SimpleNamespace(**fields)

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        total: int = self._torch.cuda.get_device_properties(device).total_memory
        return total, total

    def current_accelerator(self, check_available: bool = False) -> Any:
        return self._torch.device("cuda") if not check_available or self.is_available() else None


def _asked_by_torch() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_RELAYS):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


def _answer(owner: Any, name: str, pretend: Callable[..., Any]) -> None:
    """torch's own code gets the truth: told of a GPU, it would call C++ that this build lacks."""
    truth = getattr(owner, name, None)
    if truth is None:
        setattr(owner, name, pretend)
        return

    @wraps(truth)
    def answer(*args: Any, **kwargs: Any) -> Any:
        return (truth if _asked_by_torch() else pretend)(*args, **kwargs)

    for attribute in ("cache_clear", "cache_info"):
        if hasattr(truth, attribute):
            setattr(answer, attribute, getattr(truth, attribute))
    setattr(owner, name, answer)


def install(module: str) -> None:
    """Called when `module` has loaded, before the guard wraps its functions."""
    torch: Any = sys.modules["torch"]
    target = sys.modules[module]
    if "_simulated_gpus" not in vars(sys.modules["torch.cuda"]):
        vars(sys.modules["torch.cuda"])["_simulated_gpus"] = _Gpus(torch)
    gpus: _Gpus = sys.modules["torch.cuda"]._simulated_gpus
    answers: dict[str, dict[str, Any]] = {
        "torch.cuda": {
            "device_count": gpus.device_count,
            "is_available": gpus.is_available,
            "is_initialized": gpus.is_initialized,
            "_lazy_init": gpus.lazy_init,
            "_get_device_properties": gpus.properties,
            "_exchange_device": gpus.exchange_device,
            "_maybe_exchange_device": gpus.exchange_device,
            "mem_get_info": gpus.mem_get_info,
        },
        "torch.accelerator": {
            "device_count": gpus.device_count,
            "is_available": gpus.is_available,
            "current_accelerator": gpus.current_accelerator,
            "current_device_index": gpus.current_device,
        },
    }
    for name, pretend in answers.get(module, {}).items():
        _answer(target, name, pretend)
    if module == "torch.cuda":
        torch._C._cuda_getDevice = gpus.current_device
        torch._C._cuda_setDevice = gpus.set_device
