"""Prepares torch for the simulated GPUs, as its modules load."""

import sys

# The modules whose functions answer for a CPU-only build.
_ANSWERING = ("torch.cuda", "torch.accelerator")
_seen: set[str] = set()


def loaded(module: str) -> None:
    """Called when a module whose name starts with "torch" has loaded. It touches no CUDA."""
    if module in _seen:
        return
    _seen.add(module)
    build = sys.modules.get("torch.version")
    if module in _ANSWERING and not (getattr(build, "cuda", None) or getattr(build, "hip", None)):
        from cuda_init_guard._simulate import cpu_torch

        cpu_torch.install(module)
