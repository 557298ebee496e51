"""The simulated GPUs. This file prepares libraries for them, as their modules load."""

import sys

# The modules whose functions answer for a CPU-only build.
_ANSWERING = ("torch.cuda", "torch.accelerator")
_seen: set[str] = set()


def loaded(module: str) -> None:
    """Called at least once for each module that has loaded. It touches no CUDA."""
    if module in _seen or module not in (*_ANSWERING, "torch", "torchvision"):
        return
    _seen.add(module)
    build = sys.modules.get("torch.version")
    if getattr(build, "cuda", None):
        if module not in _ANSWERING:
            from cuda_init_guard._simulate.compute import setup

            setup.loaded(module)
    elif module in _ANSWERING and not getattr(build, "hip", None):
        from cuda_init_guard._simulate import cpu_torch

        cpu_torch.install(module)
