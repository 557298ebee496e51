"""torchvision: no call of its own is watched, but simulated cards must learn its operators."""

from cuda_init_guard._runtimes.table import Library
from cuda_init_guard._runtimes.torch_calls import prepare_for_simulation
from cuda_init_guard._system.machine import machine_gpus


class Torchvision(Library):
    """Made once the package has loaded."""

    def __init__(self, anchor: str) -> None:
        super().__init__(anchor)
        if machine_gpus() == "simulated":
            prepare_for_simulation(anchor)


LIBRARY = Torchvision
