"""Lists GPUs through NVML, or through the driver in a short-lived child process.

That child runs this file as a script, so it imports nothing from the package.
"""

import ctypes
import os
import re
import sys
from typing import Any, NamedTuple

_CHILD_TIMEOUT = 60
_DRIVER = ("libcuda.so.1", "nvcuda.dll")


class Gpu(NamedTuple):
    """One GPU, as NVML or the driver describes it."""

    name: str
    capability: tuple[int, int]
    uuid: str = ""
    mig: bool = False


class UnavailableError(Exception):
    """A library answered with an error."""


class MissingError(UnavailableError):
    """A library is not installed."""


def visible_gpus(*, ordered: bool) -> list[Gpu]:
    """`ordered` asks for the GPUs in CUDA's order, not just the right number of them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed == "":
        return []
    try:
        gpus = nvml_gpus()
        by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        by_uuid = (listed or "").startswith("GPU-")
        # CUDA puts the fastest GPU first, by a measure that NVML does not know.
        mixed = len({gpu[:2] for gpu in gpus}) > 1 and not (by_bus or by_uuid)
        mig = "MIG-" in (listed or "") or any(gpu.mig for gpu in gpus)
        if not mig and not (ordered and mixed):
            return [gpus[index] for index in select(listed, [gpu.uuid for gpu in gpus])]
    except UnavailableError:
        pass  # The driver may work all the same, as on Jetson, which has no NVML.
    try:
        return driver_gpus()
    except UnavailableError:
        return []


def select(listed: str | None, uuids: list[str]) -> list[int]:
    """The GPUs that a device list names. An invalid entry ends it; a repeated one empties it."""
    if listed is None:
        return list(range(len(uuids)))
    by_uuid = listed.startswith("GPU-")
    keys: list[Any] = []
    for entry in listed.split(","):
        number = re.match(r"\s*([+-]?[0-9]{1,100})", entry)
        key = entry if by_uuid else int(number[1]) if number else -1
        if key in keys:
            return []
        if not entry.startswith("GPU-") if by_uuid else int(key) < 0:
            break
        keys.append(key)
    chosen: list[int] = []
    for key in keys:
        found = [
            i for i, uuid in enumerate(uuids) if (uuid.startswith(key) if by_uuid else i == key)
        ]
        if len(found) != 1:
            break
        if found[0] in chosen:
            return []
        chosen += found
    return chosen


def _load(*names: str) -> ctypes.CDLL:
    name = names[sys.platform == "win32"]
    try:
        return ctypes.CDLL(name)
    except OSError:
        raise MissingError(f"{name} was not found") from None


def _call(library: ctypes.CDLL, function: str, *args: object) -> None:
    try:
        status = getattr(library, function)(*args)
    except AttributeError:
        raise UnavailableError(f"there is no {function}") from None
    if status:
        raise UnavailableError(f"{function} gave error {status}")


def nvml_gpus() -> list[Gpu]:
    """Every GPU on the machine, in bus order."""
    nvml = _load("libnvidia-ml.so.1", "nvml.dll")
    _call(nvml, "nvmlInit_v2")
    try:
        count = ctypes.c_uint()
        _call(nvml, "nvmlDeviceGetCount_v2", ctypes.byref(count))
        return [_nvml_gpu(nvml, index) for index in range(count.value)]
    finally:
        nvml.nvmlShutdown()


def _nvml_gpu(nvml: ctypes.CDLL, index: int) -> Gpu:
    handle = ctypes.c_void_p()
    name, uuid = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96)
    major, minor, mig, pending = (ctypes.c_int() for _ in range(4))
    _call(nvml, "nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(handle))
    _call(nvml, "nvmlDeviceGetName", handle, name, 96)
    _call(nvml, "nvmlDeviceGetUUID", handle, uuid, 96)
    _call(nvml, "nvmlDeviceGetCudaComputeCapability", handle, *map(ctypes.byref, (major, minor)))
    if hasattr(nvml, "nvmlDeviceGetMigMode"):  # A GPU without MIG gives an error, and stays 0.
        nvml.nvmlDeviceGetMigMode(handle, ctypes.byref(mig), ctypes.byref(pending))
    return Gpu(_text(name), (major.value, minor.value), _text(uuid), mig.value == 1)


def _text(buffer: Any) -> str:
    return str(buffer.value.decode(errors="replace"))


def driver_gpus() -> list[Gpu]:
    """The visible GPUs as the driver sees them. The driver starts in a child, not here."""
    _load(*_DRIVER)  # Loading starts nothing, and spares a machine with no driver the child.
    import json
    import subprocess

    command = [sys.executable or "", "-I", "-S", __file__]  # -S keeps the guard out of the child.
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_CHILD_TIMEOUT
        )
        answer = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"asking the driver failed: {error}") from None
    if "error" in answer:
        raise (MissingError if answer["missing"] else UnavailableError)(answer["error"])
    return [Gpu(name, (major, minor)) for name, major, minor in answer["gpus"]]


def _ask_driver() -> list[tuple[str, int, int]]:
    driver, count = _load(*_DRIVER), ctypes.c_int()
    if driver.cuInit(0) == 100:  # CUDA_ERROR_NO_DEVICE
        return []
    _call(driver, "cuInit", 0)
    _call(driver, "cuDeviceGetCount", ctypes.byref(count))
    gpus = []
    for index in range(count.value):
        device, major, minor = (ctypes.c_int() for _ in range(3))
        name = ctypes.create_string_buffer(256)
        _call(driver, "cuDeviceGet", ctypes.byref(device), index)
        _call(driver, "cuDeviceGetName", name, 256, device)
        _call(driver, "cuDeviceGetAttribute", ctypes.byref(major), 75, device)
        _call(driver, "cuDeviceGetAttribute", ctypes.byref(minor), 76, device)
        gpus.append((_text(name), major.value, minor.value))
    return gpus


if __name__ == "__main__":
    import json

    try:
        print(json.dumps({"gpus": _ask_driver()}))
    except UnavailableError as problem:
        print(json.dumps({"error": str(problem), "missing": isinstance(problem, MissingError)}))
