"""Prints each call's effects: `predicted` by the guard, or `observed` with no guard loaded."""

import ctypes
import json
import os
import sys
import warnings
from contextlib import suppress

PREDICTING = sys.argv[1] == "predicted"
if PREDICTING:
    import cuda_init_guard

    cuda_init_guard.install(until="ready")

import torch  # noqa: E402

NVML = "os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'; "
GROUP = (
    "store = torch.distributed.HashStore(); "
    "torch.distributed.init_process_group({}, store=store, rank=0, world_size=1)"
)
# The wrappers see these on any machine.
IN_PYTHON = [
    "torch.cuda.device_count()",
    "torch.cuda.is_available()",
    NVML + "torch.cuda.is_available()",
    "torch.cuda.init()",
    "torch.cuda.current_device()",
    "torch.cuda.set_device(0)",
    "torch.cuda.get_device_capability()",
    "torch.cuda.is_bf16_supported()",
    "torch.cuda.mem_get_info()",
    "torch.cuda.get_rng_state()",
    "torch.cuda.get_arch_list()",
    "torch.empty(1, device='cuda')",
    "torch.autocast('cuda')",
    "torch.cuda.amp.GradScaler()",
    "torch.backends.cudnn.version()",
    "torch.ones(1, requires_grad=True).sum().backward()",
    "torch.autograd.backward(torch.ones(1, requires_grad=True).sum())",
    "x = torch.ones(1, requires_grad=True); torch.autograd.grad(x.sum(), x)",
    "torch.__config__.show()",
    "import torch.utils.cpp_extension",
    "import torch._dynamo",
    "import torch.distributed.fsdp",
    "torch.manual_seed(0)",
    "torch.cuda.empty_cache()",
    "torch.cuda.memory_allocated()",
    "torch.cuda.is_initialized()",
    "torch.device('cuda')",
    "torch.backends.cuda.is_built()",
    "torch.backends.cudnn.is_available()",
    "torch.backends.cudnn.benchmark = True",
    "torch.accelerator.device_count()",
    "torch.accelerator.is_available()",
    NVML + "torch.accelerator.is_available()",
    "torch.accelerator.current_accelerator()",
    "torch.accelerator.current_accelerator(check_available=True)",
    "torch.accelerator.current_device_index()",
    "torch.accelerator.set_device_index(0)",
    "torch.accelerator.current_stream()",
    "torch.accelerator.synchronize()",
    "torch.accelerator.get_memory_info()",
    "torch.accelerator.get_device_capability()",
    "torch.accelerator.current_device_idx()",
    "torch.accelerator.set_device_idx(0)",
    "with torch.accelerator.device_index(0): pass",
    "with torch.cuda.device(0): pass",
    "with torch.cuda.device(-1): torch.cuda.set_device(-1)",
    "with torch.random.fork_rng(): pass",
    "with torch.random.fork_rng(devices=[]): pass",
    "torch.cuda.Stream()",
    "torch.cuda.CUDAGraph()",
    "torch.cuda.is_current_stream_capturing()",
    "torch.Generator()",
    "torch.Tensor.pin_memory(torch.ones(1))",
    "torch.Tensor.is_pinned(torch.ones(1))",
    "torch.profiler.profile()",
    "with torch.autograd.profiler.profile(): pass",
    "torch._C._get_accelerator()",
    GROUP.format("'nccl'"),
    GROUP.format("'gloo'"),
    GROUP.format(None),
]
# These need a GPU, real or simulated: they pass no wrapper, or do so behind a GPU check.
WITH_A_GPU = [
    "torch.Generator('cuda')",
    "torch.Stream()",
    "torch.get_device_module()",
    "torch.empty(1, pin_memory=True)",
    "torch.compile(lambda x: x)",
    "ctypes.CDLL('libcuda.so.1').cuInit(0)",
]


def in_a_child(function):
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writing, json.dumps(function()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(answer or "null")


def observe():
    initialized = torch.cuda.is_initialized()
    poisoned = not in_a_child(lambda: torch.cuda.init() or True)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The one narrowing that a single GPU allows.
    started = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    return {
        "initializes-torch": initialized,
        "poisons-fork": poisoned,
        "starts-driver": started,
        "caches-count": torch.cuda.device_count() > 0,
    }


def predict():
    effects = {effect for finding in cuda_init_guard.findings() for effect in finding.effects}
    return dict.fromkeys(effects - {"reads-count"}, True)


def effects_of(call):
    with suppress(Exception):  # A touch counts whether or not it succeeds.
        exec(call, {"torch": torch, "os": os, "ctypes": ctypes})
    effects = {name for name, holds in (predict() if PREDICTING else observe()).items() if holds}
    # Once torch has initialised, the count is the driver's.
    return sorted(effects - {"caches-count"} if "initializes-torch" in effects else effects)


warnings.simplefilter("ignore")
calls = IN_PYTHON + (WITH_A_GPU if sys.argv[2] == "all" else [])
print(json.dumps({call: in_a_child(lambda call=call: effects_of(call)) for call in calls}))
