"""Runs an import, then lets a forked child take one GPU. Prints that, and the constants.

Arguments: the code, then the packages whose constants matter.
"""

import json
import os
import sys

code, *packages = sys.argv[1:]
exec(code)

import torch  # noqa: E402


def is_constant(value):
    if type(value) in (tuple, list):
        return all(map(is_constant, value))
    return type(value) in (bool, int, float, str, type(None), torch.dtype, torch.device)


constants = {
    f"{name}.{key}": repr(value)
    for name, module in list(sys.modules.items())
    if name.partition(".")[0] in packages
    for key, value in list(vars(module).items())
    if not key.startswith("__") and is_constant(value)
}
if (pid := os.fork()) == 0:
    status = 1
    try:
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        torch.cuda.init()
        status = torch.cuda.device_count() != 1
    finally:
        os._exit(status)
print(json.dumps({"child_works": os.waitpid(pid, 0)[1] == 0, "constants": constants}))
