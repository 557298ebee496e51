"""The errors that people meet, word for word, so that a search for one finds the report."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cuda_init_guard._model.finding import Finding

COUNT_ASSERT = '"device >= 0 && device < num_gpus INTERNAL ASSERT FAILED"'
NO_GPUS = '"No CUDA GPUs are available"'
_FORK_ERROR = '"Cannot re-initialize CUDA in forked subprocess"'
_DRIVER_ERROR = '"CUDA driver initialization failed"'
# After these torch does not know that a fork is unsafe, and it is the driver that refuses.
_UNKNOWN_TO_TORCH = ("backward", "grad", "show")


def in_forked_child(finding: Finding) -> str:
    unknown = finding.call.startswith("cu") or finding.call.endswith(_UNKNOWN_TO_TORCH)
    return _DRIVER_ERROR if unknown else _FORK_ERROR


def torch_release(finding: Finding) -> str:
    return f"torch {(finding.torch or '').partition('+')[0]}"
