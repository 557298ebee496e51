"""Where a ROCm build of torch differs from a CUDA build. It is read from torch's source."""

from cuda_init_guard._model.touch import COUNT, DRIVER, Effects
from cuda_init_guard._runtimes import ROCM_VARIABLES, Call, Version, globals_of

VARIABLES = ROCM_VARIABLES  # HIP reads CUDA_VISIBLE_DEVICES as well.
_COUNTS_WITH_AMDSMI = (2, 4)
_EFFECTS = {
    "torch.backends.cudnn.version": DRIVER,  # It asks is_available(), and no GPU's capability.
}


def adapt(calls: list[Call]) -> list[Call]:
    return [call._replace(effects=_EFFECTS.get(call.path, call.effects)) for call in calls]


def effects_of_counting(version: Version) -> Effects:
    """amdsmi does what NVML does for NVIDIA. Without it, torch asks the runtime."""
    cuda = globals_of("torch.cuda")
    # Older releases set the flag of NVML's bindings for amdsmi too.
    has_amdsmi = cuda.get("_HAS_AMDSMI", cuda.get("_HAS_PYNVML"))
    return COUNT if has_amdsmi and version >= _COUNTS_WITH_AMDSMI else COUNT + DRIVER
