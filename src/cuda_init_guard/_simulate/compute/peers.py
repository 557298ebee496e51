"""Copies between the GPUs of one process, which DataParallel would otherwise leave to NCCL."""

import sys
from typing import Any

from cuda_init_guard._simulate.compute import torch


def _broadcast(tensor: Any, gpus: list[int]) -> list[Any]:
    return [tensor.to(torch.device("cuda", gpu)) for gpu in gpus]


def _broadcast_out(tensor: Any, out: list[Any]) -> list[Any]:
    return [target.copy_(tensor) for target in out]


def _broadcast_coalesced(tensors: list[Any], gpus: list[int], _buffer: int) -> list[list[Any]]:
    if any(tensor.get_device() != gpus[0] for tensor in tensors):
        raise RuntimeError("All tensors must be on devices[0]")
    copies = [[t.detach().to(torch.device("cuda", gpu)) for t in tensors] for gpu in gpus[1:]]
    return [list(tensors), *copies]


def install() -> None:
    for function in (_broadcast, _broadcast_out, _broadcast_coalesced):
        setattr(torch._C, function.__name__, function)
    # torch.cuda.comm.reduce_add then adds up copies.
    vars(sys.modules["torch.cuda.nccl"])["is_available"] = lambda _tensors: False
