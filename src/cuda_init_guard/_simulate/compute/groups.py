"""Makes each NCCL process group a gloo group that still goes by the name "nccl"."""

import sys
from typing import Any

from cuda_init_guard._simulate import witness


def install() -> None:
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if not (hasattr(c10d, "ProcessGroupNCCL") and hasattr(c10d, "ProcessGroupGloo")):
        return

    class SimulatedNccl(c10d.ProcessGroupGloo):  # type: ignore[misc]
        """Takes NCCL's arguments. gloo stages CUDA tensors through pinned memory by itself."""

        Options = c10d.ProcessGroupNCCL.Options

        def __init__(self, store: Any, rank: int, size: int, options: Any, *_gpu: Any) -> None:
            if witness.library().simulated_find_python():
                witness.library().simulated_gloo_stands_in()
            super().__init__(store, rank, size, timeout=options._timeout)

    # torch.distributed keeps the real classes for the program to see.
    for name in {"ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy"} & set(vars(c10d)):
        setattr(c10d, name, SimulatedNccl)
    c10d._get_split_source = lambda *_: None  # A new group connects by itself.
