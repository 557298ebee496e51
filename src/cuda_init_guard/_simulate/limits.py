"""Says what the simulated GPUs could not do, in the words of whoever asked for it."""

import os
import re

from cuda_init_guard._system.frames import LIBRARY, TORCH, USER, Stack, origin, package_of

_WITHOUT = "Turn it off for the rehearsal."
_PLAIN = "Choose the library's plain PyTorch code for the rehearsal, if it has any."
_SDPA = 'Use torch\'s own attention, such as attn_implementation="sdpa" in transformers.'
_COMPILED = r"(kernel|CUDA runtime inside) "

# (pattern, feature, remedy). A pattern is sought in the refused call, followed by the modules on
# the stack, and the first row that matches is taken.
_LIMITS = (
    (
        r"deepspeed\.ops\.adam|fused_adam",
        "DeepSpeed's FusedAdam",
        'Set "torch_adam": true among the "params" of DeepSpeed\'s "optimizer".',
    ),
    (rf"{_COMPILED}.*\b(flash_attn|xformers)", "a compiled attention kernel", _SDPA),
    (
        r"^aten::_\w*(flash|efficient|cudnn)_attention",
        "a direct call of an attention kernel",
        _SDPA,
    ),
    (rf"{_COMPILED}.*\bapex\b", "Apex's fused kernels", "Use torch's layers and optimisers."),
    (r"\bcupy", "CuPy's work on a GPU", "Use NumPy for the rehearsal."),
    (r"\bjax", "JAX's work on a GPU", "Set JAX_PLATFORMS=cpu for the rehearsal."),
    (r"\bnumba", "a numba kernel", "Set NUMBA_ENABLE_CUDASIM=1 for the rehearsal."),
    (r"libnccl", "NCCL's own library", "Make the group with torch.distributed's functions."),
    (r"^AOTInductor", "compiling ahead of time with Inductor", "Use torch.compile, which runs."),
    (r"^Triton's ", "this part of the Triton language", _PLAIN),
    (
        r"kernel .*\btriton\.",
        "a compiled Triton kernel",
        "Launch it as kernel[grid](...), with Triton 3.5 or later, and it is interpreted.",
    ),
    (r"^\S*[Ss]parse|libcusparse", "work on sparse GPU tensors", "Use dense ones, or the CPU."),
    (r"^cuMem(Export|Import)", "sharing expandable segments", "Turn expandable_segments off."),
    (r"^\S*(Graph|Capture)|in a CUDA graph", "this use of CUDA graphs", _WITHOUT),
    (r"^\w+::\S+ for ", "an operator in this low precision", "Use float32 for the rehearsal."),
    (r"^\w+::", "an operator that has no CPU kernel", _PLAIN),
    (r"^the CUDA runtime inside", "a library with a CUDA runtime of its own", _PLAIN),
    (rf"{_COMPILED}|^cu(da)?(Module|Library|Link|Launch|Func)", "a compiled CUDA kernel", _PLAIN),
    (r"", "this call of the CUDA API", ""),
)


def describe(call: str, stack: Stack) -> str:
    lines = [index for index, frame in enumerate(stack) if origin(frame) == USER]
    below = stack[lines[-1] + 1 :] if lines else stack
    text = " ".join([call, *(frame.module for frame in below)])
    feature, remedy = next(row[1:] for row in _LIMITS if re.search(row[0], text))
    # The innermost library asked for it. torch only passes on what a library asks.
    libraries = [f for kind in (TORCH, LIBRARY) for f in below if origin(f) == kind]
    through = f", through {package_of(libraries[-1].module)}," if libraries else ""
    who = "The program"
    if lines:
        frame = stack[lines[-1]]
        who = f"{frame.file.removeprefix(os.getcwd() + os.sep)}:{frame.line}"
    cannot = f"which the simulated GPUs do not support ({call})"
    return f"{who}{through} needs {feature}, {cannot}. {remedy}".rstrip()
