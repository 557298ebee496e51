"""What this machine is called, and what kind of GPU it has."""

import os

GPUS_VARIABLE = "_CUDA_INIT_GUARD_CARDS"  # A process tree may mix releases, so it keeps its name.
_DRIVER_FILES = ("/dev/kfd", "/usr/lib/wsl/lib/libcuda.so.1")


def host() -> str:
    name = os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")
    return "".join(c if c.isascii() and (c.isalnum() or c in ".-") else "_" for c in name)


def machine_gpus() -> str:
    if os.environ.get(GPUS_VARIABLE):
        return "simulated"
    # Not /dev/nvidiactl: run as root, the driver's library creates it on any machine.
    devices = os.listdir("/dev") if os.access("/dev", os.R_OK) else []
    has_gpu = any(name.startswith("nvidia") and name[6:].isdecimal() for name in devices)
    return "real" if has_gpu or any(map(os.path.exists, _DRIVER_FILES)) else "none"
