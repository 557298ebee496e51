"""The helper process: it starts the driver, writes one line about the GPUs, and ends.

gpus.py runs it as a script. It imports little, since the program is waiting for it.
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


def _gpu(driver: ctypes.CDLL, index: int, tritons_file: str) -> tuple[object, ...]:
    """The fields of a `gpus.Gpu`."""
    device, memory = ctypes.c_int(), ctypes.c_size_t()
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    _call(driver, "cuDeviceGet", ctypes.byref(device), index)
    _call(driver, "cuDeviceGetName", name, 256, device)
    _call(driver, "cuDeviceGetUuid" + "_v2" * hasattr(driver, "cuDeviceGetUuid_v2"), uuid, device)
    _call(driver, "cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    found = {"total_memory": memory.value}
    for field, attribute in _ATTRIBUTES.items():
        value = ctypes.c_int()  # It stays 0 where the driver does not know the attribute.
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
        found[field] = value.value
    digits = (uuid.raw[a:b].hex() for a, b in ((0, 4), (4, 6), (6, 8), (8, 10), (10, 16)))
    title, capability = name.value.decode(errors="replace"), (found["major"], found["minor"])
    properties = _as_triton_describes(index, tritons_file) if tritons_file else found
    return title, capability, "-".join(["GPU", *digits]), False, properties


def _as_triton_describes(index: int, file: str) -> object:
    from importlib.machinery import ExtensionFileLoader, ModuleSpec
    from importlib.util import module_from_spec

    loader = ExtensionFileLoader("cuda_utils", file)
    loader.exec_module(module := module_from_spec(ModuleSpec(loader.name, loader, origin=file)))
    return module.get_device_properties(index)


def _gpus(library: str, tritons_file: str) -> list[object]:
    driver, count = ctypes.CDLL(library), ctypes.c_int()
    if (status := driver.cuInit(0)) == _NO_DEVICE:
        return []
    if status:
        raise OSError(f"cuInit gave error {status}")
    _call(driver, "cuDeviceGetCount", ctypes.byref(count))
    return [_gpu(driver, index, tritons_file) for index in range(count.value)]


def _main(library: str, tritons_file: str, seconds: str, descriptor: str) -> None:
    if sys.platform != "win32":
        ctypes.CDLL(None).alarm(int(seconds))  # Ends it even if the program is killed meanwhile.
    try:
        reply: object = _gpus(library, tritons_file)
    except Exception as error:
        reply = str(error)
    with open(int(descriptor), "wb") as pipe:
        pipe.write(f"{reply!a}\n".encode())
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
