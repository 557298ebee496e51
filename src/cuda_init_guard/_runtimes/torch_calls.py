"""torch: the watched calls, and what each does on a machine with a GPU.

tests/test_differential.py holds this table to what torch really does.
"""

import os
import shutil
from collections.abc import Mapping
from typing import Any

from cuda_init_guard._model.touch import CACHES_COUNT, COUNT, DRIVER, INIT, POISONS_FORK, Effects
from cuda_init_guard._runtimes.dynamo import hide_from_dynamo
from cuda_init_guard._runtimes.registry import ROCM_VARIABLES
from cuda_init_guard._runtimes.table import Call, Library, Version, globals_of, parse_version
from cuda_init_guard._system.machine import machine_gpus

OLDEST = (2, 1)
STOPS_CACHING = (2, 4)
_BY_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"

# Every other torch.cuda function goes through the first three, on a CPU-only build too. The rest
# are here because some build returns before it gets that far, or does its work in C++.
CALLS = (
    Call("torch.cuda.device_count", COUNT, required=True, probe=True),
    Call("torch.cuda.is_available", DRIVER, required=True, probe=True, only_counts_under=_BY_NVML),
    Call("torch.cuda._lazy_init", INIT, required=True),
    Call("torch.cuda.is_initialized", (), probe=True),
    Call("torch.cuda.set_device", INIT, chooses_card=True),
    Call("torch.cuda.is_bf16_supported", INIT),
    Call("torch.cuda.get_arch_list", (POISONS_FORK,), since=(2, 13), asks=False),
    Call("torch.backends.cudnn.version", INIT, since=(2, 10)),
    Call("torch.accelerator.device_count", INIT, since=(2, 6), before=(2, 8), probe=True),
    Call("torch.accelerator.is_available", INIT, since=(2, 6), before=(2, 7), probe=True),
    Call("torch.accelerator.current_accelerator", DRIVER, since=(2, 6), before=(2, 7)),
    Call("torch.accelerator.device_count", COUNT, since=(2, 8), probe=True),
    Call(
        "torch.accelerator.is_available",
        DRIVER,
        since=(2, 7),
        probe=True,
        only_counts_under=_BY_NVML,
    ),
    Call(
        "torch.accelerator.current_accelerator",
        DRIVER,
        since=(2, 7),
        only_counts_under=_BY_NVML,
        enabled_by="check_available",
    ),
    Call("torch.accelerator.current_device_index", INIT, since=(2, 6)),
    Call("torch.accelerator.set_device_index", INIT, since=(2, 6), chooses_card=True),
    Call("torch.accelerator.current_stream", INIT, since=(2, 6)),
    Call("torch.accelerator.synchronize", INIT, since=(2, 6)),
    Call("torch.accelerator.get_memory_info", INIT, since=(2, 13)),
    Call("torch.accelerator.get_device_capability", INIT, since=(2, 13)),
    # Not backward() and grad() themselves: TorchScript knows those by their id.
    Call("torch.autograd._make_grads", DRIVER, before=(2, 3), asks=False),
    Call("torch.autograd._engine_run_backward", DRIVER, since=(2, 3), asks=False),
    Call("torch.__config__.show", DRIVER, asks=False),
)

_TRIPWIRES = {"_is_compiled": ("is_available", "device_count"), "_is_in_bad_fork": ("_lazy_init",)}


def calls_for(version: Version) -> list[Call]:
    return [call for call in CALLS if call.since <= max(version, OLDEST) < call.before]


class Torch(Library):
    """The torch of this process, whichever its version and build."""

    package = "torch"
    anchor = "torch.cuda"
    alias_holders = ("torch.cuda.random", "torch.cuda.memory")
    tripwires = _TRIPWIRES

    def __init__(self) -> None:
        build = globals_of("torch.version")
        self._release = str(build.get("__version__", "unknown"))
        self._version = parse_version(self._release) or (99, 0)
        self._gpu_build = bool(build.get("hip") or build.get("cuda"))
        self._find_state()
        self.title = f"torch {self._release}"
        self.calls = {call.path: call for call in calls_for(self._version)}
        self.device_variables = ROCM_VARIABLES if build.get("hip") else ()
        if self._version < OLDEST:
            self.problem = f"{self.title} is older than 2.1."

    def _find_state(self) -> None:
        cuda = globals_of(self.anchor)
        self._is_initialized = cuda.get("is_initialized", bool)
        self._cache_info = getattr(cuda.get("device_count"), "cache_info", None)

    @property
    def initialized(self) -> bool:
        return bool(self._is_initialized())

    @property
    def count_is_cached(self) -> bool:
        return bool(self._cache_info and self._cache_info().currsize)

    def conditions(self) -> dict[str, Any]:
        gpus = machine_gpus()
        if gpus == "simulated":
            simulation = "driver" if self._gpu_build else "python"
            return {"torch": self._release, "gpus": gpus, "simulation": simulation}
        sees_none = not self._gpu_build or os.environ.get("CUDA_VISIBLE_DEVICES") == ""
        return {"torch": self._release, "gpus": "none" if sees_none else gpus}

    def effects_of(self, call: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Effects:
        effects = call.effects_now(args, kwargs)
        return tuple(e for e in effects if e != CACHES_COUNT or self._version < STOPS_CACHING)

    def loaded(self, module: str) -> None:
        if module == self.anchor:
            self._find_state()
        if not self._gpu_build and machine_gpus() == "simulated":
            from cuda_init_guard._simulate import cpu_torch

            cpu_torch.install(module)

    def wrapped(self) -> None:
        hide_from_dynamo()

    def call_made_by_loading(self, module: str) -> Call | None:
        """With a toolkit present, cpp_extension calls is_available() on a CUDA build alone."""
        if module != "torch.utils.cpp_extension" or self._gpu_build:
            return None
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        found = home or shutil.which("nvcc") or os.path.exists("/usr/local/cuda")
        return self.calls["torch.cuda.is_available"] if found else None


LIBRARY = Torch
