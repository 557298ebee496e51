"""The collectives that NCCL has and gloo lacks, or takes in fewer shapes, made from those it has.

Each takes the method that it stands in for, and then that method's arguments.
"""

import sys
from functools import partialmethod
from typing import Any

from cuda_init_guard._simulate.compute import gpu, kernels, torch

_c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
_batches: dict[Any, list[Any]] = {}  # Group -> the work begun since it started coalescing.


def _finished(tensors: list[Any]) -> Any:
    future = torch.futures.Future()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future)


def _reduce(method: Any, group: Any, tensors: list[Any], options: Any) -> Any:
    if options.reduceOp == _c10d.ReduceOp.PREMUL_SUM:
        gpu.refuse("NCCL's PREMUL_SUM")
    if options.reduceOp != _c10d.ReduceOp.AVG:
        return method(group, tensors, options)
    summing = type(options)()
    if hasattr(options, "rootRank"):
        summing.rootRank = options.rootRank
    method(group, tensors, summing).wait()
    for tensor in tensors:
        tensor.detach().copy_(tensor.detach() / group.size())
    return _finished(tensors)


def _reduce_to_root(method: Any, group: Any, tensors: list[Any], options: Any) -> Any:
    """gloo leaves partial sums on the other ranks."""
    is_root = group.rank() == options.rootRank
    return _reduce(method, group, tensors if is_root else [t.clone() for t in tensors], options)


def _reduce_scatter(_: Any, group: Any, outputs: Any, inputs: Any, options: Any) -> Any:
    [output], [parts] = outputs, inputs
    whole, reducing = _joined(parts), _c10d.AllreduceOptions()
    reducing.reduceOp = options.reduceOp
    _reduce(type(group).allreduce, group, [whole], reducing).wait()
    output.detach().copy_(_split(whole, parts)[group.rank()].view(output.shape))
    return _finished(outputs)


def _reduce_scatter_one(method: Any, group: Any, output: Any, whole: Any, *options: Any) -> Any:
    if whole.numel() != output.numel() * group.size():
        raise ValueError("input tensor must be the same size as output size times world size")
    return _reduce_scatter(method, group, [output], [whole.view(group.size(), -1)], *options)


def _gather(method: Any, group: Any, outputs: Any, inputs: Any, *options: Any) -> Any:
    [parts], [mine] = outputs, inputs
    if all(part.shape == mine.shape for part in parts):
        return method(group, outputs, inputs, *options)
    return _exchange(method, group, parts, [mine] * group.size())


def _gather_one(method: Any, group: Any, whole: Any, mine: Any, *options: Any) -> Any:
    return method(group, whole.view(-1), mine.reshape(-1), *options)


def _exchange(_: Any, group: Any, outputs: Any, inputs: Any, _options: Any = None) -> Any:
    whole, sizes = _joined(outputs), ([part.numel() for part in each] for each in (outputs, inputs))
    group.alltoall_base(whole, _joined(inputs), *sizes, _c10d.AllToAllOptions()).wait()
    for output, part in zip(outputs, _split(whole, outputs), strict=True):
        output.detach().copy_(part.view(output.shape))
    return _finished(outputs)


def _start_batch(_: Any, group: Any, _device: Any) -> None:
    _batches[group] = []


def _end_batch(_: Any, group: Any, _device: Any) -> Any:
    for work in _batches.pop(group):
        work.wait()
    return _finished([])


def _unchanged(method: Any, *args: Any) -> Any:
    return method(*args)


def _joined(parts: Any) -> Any:
    return torch.cat([part.detach().flatten() for part in parts])


def _split(whole: Any, like: Any) -> Any:
    return whole.split([part.numel() for part in like])


_STAND_INS: dict[str, kernels.Kernel] = {
    "allreduce": _reduce,
    "reduce": _reduce_to_root,
    "reduce_scatter": _reduce_scatter,
    "reduce_scatter_single": _reduce_scatter_one,
    "_reduce_scatter_base": _reduce_scatter_one,
    "allgather": _gather,
    "all_gather_single": _gather_one,
    "_allgather_base": _gather_one,
    "alltoall": _exchange,
    "_start_coalescing": _start_batch,
    "_end_coalescing": _end_batch,
    # A batch must wait for these too.
    **dict.fromkeys(("send", "recv", "broadcast", "gather", "scatter"), _unchanged),
    **dict.fromkeys(("alltoall_base", "all_to_all_single", "allreduce_coalesced"), _unchanged),
}


def _choose(group: Any, stand_in: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Other groups keep their limits, as they would on hardware."""
    first, *_ = *args, None
    while isinstance(first, list) and first:
        first = first[0]
    is_nccl = "cuda:nccl" in _c10d._world.pg_backend_config.get(group, "")
    # Only torch.distributed's own functions are sure to pass arguments in the form used above.
    is_usual = sys._getframe(1).f_globals is vars(_c10d) and not kwargs
    if is_nccl and is_usual and getattr(getattr(first, "device", first), "type", "") == "cuda":
        work = stand_in(method, group, *args)
    else:
        work = method(group, *args, **kwargs)
    if work is not None and group in _batches:
        _batches[group].append(work)
    return work


def install() -> None:
    for name, stand_in in _STAND_INS.items() if _c10d else ():
        if method := getattr(_c10d.ProcessGroup, name, None):
            setattr(_c10d.ProcessGroup, name, partialmethod(_choose, stand_in, method))
