"""Prints torch's answers under each device list: its `own`, or `shielded`.

Each of torch's own comes from a fresh fork. The shielded ones all come from this one process.
"""

import json
import os
import sys
import warnings

import torch

SHIELDED, *LISTS = sys.argv[1] == "shielded", *sys.argv[2:]
QUESTIONS = [
    "cuda.is_available()",
    "by_nvml(cuda.is_available)",
    "cuda.device_count()",
    "cuda.current_device()",
    "described(cuda.get_device_properties(0))",
    "described(cuda.get_device_properties(device='cuda:1'))",
    "cuda.get_device_properties()",
    "cuda.get_device_properties(torch.device('cuda'))",
    "cuda.get_device_properties(99)",
    "cuda.get_device_properties(-1)",
    "cuda.get_device_properties('cpu')",
    "cuda.get_device_name()",
    "[cuda.get_device_capability(i) for i in range(cuda.device_count())]",
    "cuda.is_bf16_supported()",
    "cuda.is_bf16_supported(including_emulation=False)",
    "cuda.is_tf32_supported()",
    "cuda.get_arch_list()",
    "cuda.get_gencode_flags()",
    "torch.backends.cudnn.version()",
    "torch.autocast('cuda', torch.bfloat16)._enabled",
    "cuda.amp.GradScaler().is_enabled()",
    "hasattr(torch, 'accelerator') and torch._C._get_accelerator()",
    "hasattr(torch, 'accelerator') and torch.get_device_module().__name__",
    "torch.accelerator.is_available()",
    "by_nvml(torch.accelerator.is_available)",
    "torch.accelerator.device_count()",
    "torch.accelerator.current_accelerator()",
    "torch.accelerator.current_accelerator(check_available=True)",
    "torch.accelerator.current_device_index()",
    "torch.accelerator.current_device_idx()",
]


def by_nvml(question):
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    try:
        return question()
    finally:
        del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]


def described(gpu):
    fields = {name: str(getattr(gpu, name)) for name in dir(gpu) if name[0] != "_"}
    uuid = getattr(gpu, "uuid", None)
    return fields, uuid and uuid.bytes, isinstance(gpu, torch.cuda._CudaDeviceProperties)


def ask(question):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "Use `current_device_index`")  # The shield omits it.
        try:
            answer = repr(eval(question, globals() | {"cuda": torch.cuda}))
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
    return [answer, *(str(warning.message) for warning in caught)]


def in_a_child(function, *args):
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writing, json.dumps(function(*args)).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(answer or "null")


def under_each_list(ask):
    answers = {}
    for listed in LISTS:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({} if listed == "unset" else {"CUDA_VISIBLE_DEVICES": listed})
        answers |= {f"{listed}: {question}": ask(question) for question in QUESTIONS}
    return answers


def narrow_and_start():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    torch.cuda.init()
    return torch.cuda.device_count()


if SHIELDED:
    import cuda_init_guard

    with cuda_init_guard.shield():
        answers = under_each_list(ask)
else:
    answers = under_each_list(lambda question: in_a_child(ask, question))
print(json.dumps(answers | {"afterwards": in_a_child(narrow_and_start)}))
