"""The helper process: starts the driver, writes one line about the GPUs, and ends.

It runs as a script, and imports little, since the program is waiting for it.
"""

import ctypes
import os
import sys

_NO_DEVICE = 100
# torch's name for a property -> its CUdevice_attribute.
_ATTRIBUTES = {
    "major": 75,
    "minor": 76,
    "multi_processor_count": 16,
    "max_threads_per_multi_processor": 39,
    "max_threads_per_block": 1,
    "warp_size": 10,
    "regs_per_multiprocessor": 82,
    "shared_memory_per_block": 8,
    "shared_memory_per_block_optin": 97,
    "shared_memory_per_multiprocessor": 81,
    "L2_cache_size": 38,
    "clock_rate": 13,
    "memory_clock_rate": 36,
    "memory_bus_width": 37,
    "is_integrated": 18,
    "is_multi_gpu_board": 84,
    "pci_bus_id": 33,
    "pci_device_id": 34,
    "pci_domain_id": 50,
}


def _call(driver: ctypes.CDLL, function: str, *args: object) -> None:
    if status := getattr(driver, function)(*args):
        raise OSError(f"{function} gave error {status}")


def _gpu(driver: ctypes.CDLL, index: int) -> dict[str, object]:
    device, memory = ctypes.c_int(), ctypes.c_size_t()
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    _call(driver, "cuDeviceGet", ctypes.byref(device), index)
    _call(driver, "cuDeviceGetName", name, 256, device)
    _call(driver, "cuDeviceGetUuid_v2", uuid, device)
    _call(driver, "cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    title = name.value.decode(errors="replace")
    gpu = {"name": title, "gcnArchName": title, "uuid": uuid.raw, "total_memory": memory.value}
    for field, attribute in _ATTRIBUTES.items():
        value = ctypes.c_int()  # It stays 0 where the driver does not know the attribute.
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
        gpu[field] = value.value
    return gpu


def _gpus(library: str) -> list[dict[str, object]]:
    driver, count = ctypes.CDLL(library), ctypes.c_int()
    if (status := driver.cuInit(0)) == _NO_DEVICE:
        return []
    if status:
        raise OSError(f"cuInit gave error {status}")
    _call(driver, "cuDeviceGetCount", ctypes.byref(count))
    return [_gpu(driver, index) for index in range(count.value)]


def main(library: str, descriptor: str, seconds: str) -> None:
    ctypes.CDLL(None).alarm(int(seconds))  # Ends it even if the program is killed meanwhile.
    try:
        reply: object = _gpus(library)
    except (OSError, AttributeError) as error:
        reply = str(error)
    with open(int(descriptor), "w", encoding="ascii") as pipe:
        pipe.write(f"{reply!a}\n")
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
