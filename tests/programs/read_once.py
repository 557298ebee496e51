"""Usage: read_once.py MOMENT NAME=VALUE...  Sets them just after MOMENT, and prints what holds."""

import json
import os
import sys


def passed(moment):
    if moment == sys.argv[1]:
        os.environ.update(setting.split("=") for setting in sys.argv[2:])


passed("start")
import torch  # noqa: E402

passed("imports-torch")
torch.cuda.is_available()
passed("starts-driver")
backend = torch.cuda.get_allocator_backend()
if backend == "native":  # The simulator has no memory pools for the other.
    torch.cuda.init()
    passed("initializes-torch")
    torch.empty(1, device="cuda")
effects = {
    "backend": torch.cuda.get_allocator_backend() != "native",
    "max_split_size_mb": backend == "native"
    and torch.cuda.memory_stats()["max_split_size"] == 2**26,
    "tf32": torch.backends.cuda.matmul.allow_tf32,
    "cusolver": "Cusolver" in str(torch.backends.cuda.preferred_linalg_library()),
}
print(json.dumps([name for name, holds in effects.items() if holds]))
