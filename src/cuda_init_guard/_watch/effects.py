"""The watched calls, and what each does on a machine with a GPU.

tests/test_differential.py holds this table to what torch really does.
"""

import os
import re
from typing import Any, NamedTuple

from cuda_init_guard._rules import (
    CACHES_COUNT,
    INITIALIZES_TORCH,
    POISONS_FORK,
    READS_COUNT,
    STARTS_DRIVER,
    Effects,
)

Version = tuple[int, int]
OLDEST = (2, 1)
STOPS_CACHING = (2, 4)

COUNT = (READS_COUNT, CACHES_COUNT)
DRIVER = (POISONS_FORK, STARTS_DRIVER)
INIT = (CACHES_COUNT, POISONS_FORK, STARTS_DRIVER, INITIALIZES_TORCH)


class Call(NamedTuple):
    path: str
    effects: Effects
    since: Version = OLDEST
    before: Version = (999, 0)
    required: bool = False  # Without it the guard cannot vouch for a run.
    nvml_aware: bool = False  # Only counts under PYTORCH_NVML_BASED_CUDA_CHECK=1.
    asks: bool = True  # False where CUDA starts as a side effect, and a stale list does no harm.
    probe: bool = False  # Reported when it is tested without being called.
    enabled_by: str = ""  # Does nothing unless this, its first argument, is true.

    @property
    def module(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def effects_now(self, version: Version, args: tuple[Any, ...], kwargs: Any) -> Effects:
        if self.enabled_by and not (args[0] if args else kwargs.get(self.enabled_by)):
            return ()
        # Libraries set this variable while they are imported, so it is read at each call.
        by_nvml = self.nvml_aware and os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1"
        effects = COUNT if by_nvml else self.effects
        return tuple(e for e in effects if e != CACHES_COUNT or version < STOPS_CACHING)


# Every other torch.cuda function goes through the first three, on a CPU-only build too. The rest
# are here because some build returns before it gets that far, or does its work in C++.
CALLS = (
    Call("torch.cuda.device_count", COUNT, required=True, probe=True),
    Call("torch.cuda.is_available", DRIVER, required=True, probe=True, nvml_aware=True),
    Call("torch.cuda._lazy_init", INIT, required=True),
    Call("torch.cuda.is_initialized", (), probe=True),
    Call("torch.cuda.set_device", INIT),
    Call("torch.cuda.is_bf16_supported", INIT),
    Call("torch.cuda.get_arch_list", (POISONS_FORK,), since=(2, 13), asks=False),
    Call("torch.backends.cudnn.version", INIT, since=(2, 10)),
    Call("torch.accelerator.device_count", INIT, since=(2, 6), before=(2, 8), probe=True),
    Call("torch.accelerator.is_available", INIT, since=(2, 6), before=(2, 7), probe=True),
    Call("torch.accelerator.current_accelerator", DRIVER, since=(2, 6), before=(2, 7)),
    Call("torch.accelerator.device_count", COUNT, since=(2, 8), probe=True),
    Call("torch.accelerator.is_available", DRIVER, since=(2, 7), probe=True, nvml_aware=True),
    Call(
        "torch.accelerator.current_accelerator",
        DRIVER,
        since=(2, 7),
        nvml_aware=True,
        enabled_by="check_available",
    ),
    Call("torch.accelerator.current_device_index", INIT, since=(2, 6)),
    Call("torch.accelerator.set_device_index", INIT, since=(2, 6)),
    Call("torch.accelerator.current_stream", INIT, since=(2, 6)),
    Call("torch.accelerator.synchronize", INIT, since=(2, 6)),
    Call("torch.accelerator.get_memory_info", INIT, since=(2, 13)),
    Call("torch.accelerator.get_device_capability", INIT, since=(2, 13)),
    # Not backward() and grad() themselves: TorchScript knows those by their id.
    Call("torch.autograd._make_grads", DRIVER, before=(2, 3), asks=False),
    Call("torch.autograd._engine_run_backward", DRIVER, since=(2, 3), asks=False),
    Call("torch.__config__.show", DRIVER, asks=False),
)

# A helper that torch looks up at each call -> the calls that it gives away. These see a name that
# was bound before the guard was armed, and the touch that freezes CUDA after the window closed.
TRIPWIRES = {"_is_compiled": ("is_available", "device_count"), "_is_in_bad_fork": ("_lazy_init",)}


def parse_version(text: str) -> Version | None:
    found = re.match(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else None


def calls_for(version: Version) -> list[Call]:
    return [call for call in CALLS if call.since <= max(version, OLDEST) < call.before]
