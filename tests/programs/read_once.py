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
split = None
if (
    torch.cuda.get_allocator_backend() == "native"
):  # The simulator has no memory pools for the other.
    try:
        torch.cuda.init()
    except RuntimeError as error:
        # A backend that comes after the import is not ignored: torch fails an assertion.
        if "backend parsed at load time" not in str(error):
            raise
    else:
        passed("initializes-torch")
        torch.empty(1, device="cuda")
        split = torch.cuda.memory_stats()["max_split_size"]
effects = {
    "backend": torch.cuda.get_allocator_backend() != "native",
    "max_split_size_mb": split == 64 << 20,
    "tf32": torch.backends.cuda.matmul.allow_tf32,
    "cusolver": "Cusolver" in str(torch.backends.cuda.preferred_linalg_library()),
}
print(json.dumps([name for name, holds in effects.items() if holds]))
