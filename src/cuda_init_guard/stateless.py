"""Questions about GPUs that freeze nothing, and so are safe at module level and in `skipif`.

Each call reads CUDA_VISIBLE_DEVICES afresh and asks NVML, or where that cannot answer, the driver
in a child process. None imports torch, starts the CUDA driver here, keeps anything or raises.
They know NVIDIA's GPUs only.
"""

import os as _os

from cuda_init_guard._system import gpus as _gpus
from cuda_init_guard._system import machine as _machine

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


def _gpu(index: int) -> _gpus.Gpu | None:
    gpus = _visible_gpus(ordered=True)
    return next((gpu for place, gpu in enumerate(gpus) if place == index), None)


def _visible_gpus(*, ordered: bool) -> list[_gpus.Gpu]:
    """`ordered` asks for the GPUs in CUDA's order, not just the right number of them."""
    listed = _os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed == "":
        return []
    try:
        gpus = _gpus.nvml_gpus()
        by_bus = _os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        by_uuid = (listed or "").startswith("GPU-")
        # CUDA puts the fastest GPU first, by a measure that NVML does not know.
        mixed = len({gpu[:2] for gpu in gpus}) > 1 and not (by_bus or by_uuid)
        mig = "MIG-" in (listed or "") or any(gpu.mig for gpu in gpus)
        if not mig and not (ordered and mixed):
            return [
                gpus[index] for index in _machine.listed_gpus(listed, [gpu.uuid for gpu in gpus])
            ]
    except _gpus.UnavailableError:
        pass  # The driver may work all the same, as on Jetson, which has no NVML.
    try:
        return _gpus.driver_gpus()
    except _gpus.UnavailableError:
        return []
