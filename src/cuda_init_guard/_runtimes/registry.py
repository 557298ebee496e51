"""The libraries that are watched, and the variables that choose each vendor's cards."""

from importlib import import_module

from cuda_init_guard._runtimes.table import Library

# The module that a library must have loaded -> the file that describes it, in a class `LIBRARY`.
ANCHORS = {
    "torch.cuda": "torch_calls",
    "torchvision": "torchvision_calls",
    "accelerate.launchers": "accelerate_calls",
    "lightning.fabric.strategies.launchers.multiprocessing": "lightning_calls",
    "lightning_fabric.strategies.launchers.multiprocessing": "lightning_calls",
}
# The anchors that their package always loads: it cannot be watched without them.
REQUIRED = frozenset({"torch.cuda"})
CUDA_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
ROCM_VARIABLES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
DEVICE_VARIABLES = CUDA_VARIABLES + ROCM_VARIABLES


def describe(anchor: str) -> Library:
    library: Library = import_module(f"{__package__}.{ANCHORS[anchor]}").LIBRARY(anchor)
    return library
