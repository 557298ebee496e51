"""What this machine is called, what kind of GPU it has, and which ones a device list names."""

import os

GPUS_VARIABLE = "_CUDA_INIT_GUARD_CARDS"  # A process tree may mix releases, so it keeps its name.
_DRIVER_FILES = ("/dev/kfd", "/usr/lib/wsl/lib/libcuda.so.1")


def host() -> str:
    name = os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")
    return "".join(c if c.isascii() and (c.isalnum() or c in ".-") else "_" for c in name)


def is_simulated() -> bool:
    return bool(os.environ.get(GPUS_VARIABLE))


def machine_gpus() -> str:
    if is_simulated():
        return "simulated"
    # Not /dev/nvidiactl: run as root, the driver's library creates it on any machine.
    devices = os.listdir("/dev") if os.access("/dev", os.R_OK) else []
    has_gpu = any(name.startswith("nvidia") and name[6:].isdecimal() for name in devices)
    return "real" if has_gpu or any(os.access(f, os.F_OK) for f in _DRIVER_FILES) else "none"


def list_entries(listed: str) -> list[int | str]:
    """The numbers or UUIDs in a device list. An invalid one ends it; a repeat empties it."""
    import re

    by_uuid = listed.startswith(("GPU-", "MIG-"))
    entries: list[int | str] = []
    for text in listed.split(","):
        number = re.match(r"\s*([+-]?[0-9]{1,100})", text)
        entry = text if by_uuid else int(number[1]) if number else -1
        if entry in entries:
            return []
        if not text.startswith(listed[:4]) if by_uuid else int(entry) < 0:
            break
        entries.append(entry)
    return entries


def hides_every_gpu(listed: str | None) -> bool:
    """As "", "-1" and "NoDevFiles" do."""
    return listed is not None and not list_entries(listed)


def listed_gpus(listed: str | None, uuids: list[str]) -> list[int]:
    """The places in `uuids`, which are the machine's, of the GPUs that a device list names."""
    if listed is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in list_entries(listed):
        found = [
            place
            for place, uuid in enumerate(uuids)
            if (uuid.startswith(entry) if isinstance(entry, str) else place == entry)
        ]
        if len(found) != 1:
            break
        if found[0] in chosen:
            return []
        chosen += found
    return chosen
