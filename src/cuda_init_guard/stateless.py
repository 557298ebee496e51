"""Questions about GPUs that freeze nothing, and so are safe at module level and in `skipif`.

Each call reads CUDA_VISIBLE_DEVICES afresh and asks NVML, or where that cannot answer, the driver
in a child process. None imports torch, starts the CUDA driver here, keeps anything or raises.
They know NVIDIA's GPUs only.
"""

from cuda_init_guard._system.gpus import Gpu as _Gpu
from cuda_init_guard._system.gpus import visible_gpus as _visible_gpus

__all__ = ["device_capability", "device_count", "device_name", "is_available"]


def device_count() -> int:
    """How many GPUs a process that started CUDA now would have."""
    return len(_visible_gpus(ordered=False))


def is_available() -> bool:
    """Whether there is at least one."""
    return device_count() > 0


def device_capability(index: int = 0) -> tuple[int, int] | None:
    """(major, minor) of a visible GPU, or None if there is no such device."""
    gpu = _gpu(index)
    return gpu.capability if gpu else None


def device_name(index: int = 0) -> str | None:
    """The name of a visible GPU, or None if there is no such device."""
    gpu = _gpu(index)
    return gpu.name if gpu else None


def _gpu(index: int) -> _Gpu | None:
    gpus = _visible_gpus(ordered=True)
    return next((gpu for place, gpu in enumerate(gpus) if place == index), None)
