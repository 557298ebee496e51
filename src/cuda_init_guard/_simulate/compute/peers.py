"""Copies between the cards of one process, which DataParallel would otherwise leave to NCCL."""

import sys
from typing import Any

from cuda_init_guard._simulate.compute import torch


def _broadcast(tensor: Any, cards: list[int]) -> list[Any]:
    return [tensor.to(torch.device("cuda", card)) for card in cards]


def _broadcast_out(tensor: Any, out: list[Any]) -> list[Any]:
    return [target.copy_(tensor) for target in out]


def _broadcast_coalesced(tensors: list[Any], cards: list[int], _buffer: int) -> list[list[Any]]:
    if any(tensor.get_device() != cards[0] for tensor in tensors):
        raise RuntimeError("All tensors must be on devices[0]")
    copies = [[t.detach().to(torch.device("cuda", card)) for t in tensors] for card in cards[1:]]
    return [list(tensors), *copies]


def install() -> None:
    for function in (_broadcast, _broadcast_out, _broadcast_coalesced):
        setattr(torch._C, function.__name__, function)
    # torch.cuda.comm.reduce_add then adds up copies.
    vars(sys.modules["torch.cuda.nccl"])["is_available"] = lambda _tensors: False
