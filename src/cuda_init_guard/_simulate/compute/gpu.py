"""What a GPU would do around a kernel: refuse it, open a context, hold its memory, draw for it."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from cuda_init_guard._simulate import witness
from cuda_init_guard._simulate.compute import torch

CPU = torch.device("cpu")
_UNSUPPORTED = 801
_driver = witness.library()
_driver.cudaGetErrorString.restype = ctypes.c_char_p
_drawing = threading.RLock()


def launch(name: str, device: Any) -> None:
    """Tells the driver of an operator, and fails where its kernel would."""
    if status := _driver.simulated_operator(name.encode(), device.index):
        if status != _UNSUPPORTED:  # torch meets the same error here, and raises it in its way.
            torch.ops.aten.empty.memory_format([1], device=device)
        raise RuntimeError(f"CUDA error: {_driver.cudaGetErrorString(status).decode()}")


def refuse(what: str) -> NoReturn:
    raise RuntimeError(_driver.cudaGetErrorString(_driver.simulated_limit(what.encode())).decode())


def host_view(tensor: Any, storages: dict[int, Any]) -> Any:
    """The same memory, as a CPU tensor. Views that share `storages` are seen to overlap."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=CPU)
    memory = tensor.untyped_storage()
    if (address := memory.data_ptr()) not in storages:
        storages[address] = torch._C._construct_storage_from_data_pointer(
            address, CPU, memory.nbytes()
        )
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    view.set_(storages[address], tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        torch._C._set_conj(view, True)
    if tensor.is_neg():
        torch._C._set_neg(view, True)
    return view


def upload(result: Any, device: Any) -> Any:
    """A copy in memory from torch's own allocator, which so keeps its statistics."""
    if result.layout != torch.strided or result.is_nested or result.is_quantized:
        return result.to(device)
    result = result.resolve_conj().resolve_neg()
    tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
    ctypes.memmove(tensor.data_ptr(), result.data_ptr(), tensor.untyped_storage().nbytes())
    return tensor


@contextmanager
def drawing(device: Any, generator: Any = None) -> Iterator[None]:
    """For one operator, the CPU's generator follows from the GPU's seed and offset alone."""
    generator = generator or torch.cuda.default_generators[device.index]
    if generator.device.type != "cuda":
        raise RuntimeError(
            f"Expected a 'cuda' device type for generator but found '{generator.device.type}'"
        )
    with _drawing:
        offset, state = generator.get_offset(), torch.default_generator.get_state()
        generator.set_offset(offset + 4)
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        try:
            yield
        finally:
            torch.default_generator.set_state(state)
