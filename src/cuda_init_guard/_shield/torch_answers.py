"""torch: what stands in for the native calls at which its questions end."""

import mmap
import os
import re
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NoReturn

from cuda_init_guard._runtimes import globals_of, parse_version
from cuda_init_guard._shield import AnsweredError, UnansweredError
from cuda_init_guard._shield.driver import Gpu, find_driver
from cuda_init_guard._shield.properties import Properties
from cuda_init_guard._shield.replay import Replay
from cuda_init_guard._simulate import cpu_torch
from cuda_init_guard._system.machine import machine_gpus

_NO_GPU = "No CUDA GPUs are available"
_NO_DRIVER = (
    "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU and installed "
    "a driver from http://www.nvidia.com/Download/index.aspx"
)
_ARCH_FLAGS = re.compile(rb"\0(sm_\d+[a-z]?(?: (?:sm|compute)_\d+[a-z]?)*)(?=\0)")


def sees_gpus() -> bool:
    """Whether this build could tell the caller of a GPU."""
    if globals_of("torch.version").get("cuda"):
        return True
    return machine_gpus() == "simulated" and not cpu_torch._asked_by_torch()


def answer(path: str, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> object:
    if globals_of("torch.version").get("hip"):
        raise UnansweredError("the shield knows no AMD GPU")
    replay = _Cuda().replay if sees_gpus() else Replay({})
    if path.startswith("torch._C."):
        copy: Any = replay.stand_ins.get(path, function)
    elif (copy := replay.view(function)) is function:
        raise UnansweredError("other code has replaced torch's function")
    try:
        return copy(*args, **kwargs)
    except UnansweredError:
        raise
    except Exception as error:
        raise AnsweredError(error) from None


class _Cuda:
    """CUDA for the length of one question. The driver is asked only if the question gets to it."""

    def __init__(self) -> None:
        self._build, self._native = globals_of("torch.version"), globals_of("torch._C")
        stand_ins = _refusals() | {
            "torch.cuda._lazy_init": self._initialize,
            "torch.cuda._get_device_properties": self._properties,
            # It copies a number to the GPU, which every GPU can do.
            "torch.cuda._check_bf16_tensor_supported": lambda device: True,
            "torch._C._cuda_getDeviceCount": self._count,
            "torch._C._cuda_getDevice": self._current_device,
            "torch._C._cuda_getArchFlags": _arch_flags if self._build.get("cuda") else lambda: None,
            "torch._C._accelerator_deviceCount": self._count,
            "torch._C._accelerator_getDeviceIndex": self._current_device,
            "torch._C._accelerator_getAccelerator": self._accelerator,
        }
        if self._build.get("cuda"):
            stand_ins["torch._C._get_accelerator"] = self._usable_accelerator
        self.replay = Replay(stand_ins)

    def _gpus(self) -> list[Gpu]:
        if (in_bad_fork := self._native.get("_cuda_isInBadFork")) and in_bad_fork():
            raise UnansweredError("CUDA was started before this process was forked")
        if not (driver := find_driver()):
            return []
        if driver.cuda_major < (parse_version(self._build.get("cuda") or "") or (0, 0))[0]:
            raise UnansweredError("the driver is too old for this build of torch")
        return driver.gpus()

    def _count(self) -> int:
        return len(self._gpus())

    def _initialize(self) -> None:
        if not self._gpus():
            raise RuntimeError(_NO_GPU if find_driver() else _NO_DRIVER)
        self.replay.globals_of("torch.cuda")["_initialized"] = True  # Counting now skips NVML.

    def _current_device(self) -> int:
        self._initialize()
        return 0  # Choosing another would have started CUDA.

    def _properties(self, index: int) -> Properties:
        if index >= len(gpus := self._gpus()):
            raise UnansweredError("NVML lists a GPU that the driver does not")
        return Properties(gpus[index], self._native.get("_CudaDeviceProperties"))

    def _accelerator(self) -> Any:
        counts = parse_version(self._build["__version__"]) == (2, 6)  # Later ones name the build's.
        if self._build.get("cuda") and not counts:
            return self._native["_accelerator_getAccelerator"]()
        if counts and not self._gpus():
            _refuse("_accelerator_getAccelerator")
        return self._native["device"]("cuda")

    def _usable_accelerator(self, check: bool | None = None) -> Any:
        """What `torch.get_device_module()` asks."""
        if self._accelerator().type != "cuda" or (check and not self._gpus()):
            _refuse("_get_accelerator")
        return self._native["device"]("cuda" if self._gpus() else "cpu")


@cache
def _refusals() -> dict[str, object]:
    """A later torch may ask through a native call that has no stand-in here."""
    names = [name for name in list(globals_of("torch._C")) if name.startswith(("_cuda_", "_accel"))]
    return {f"torch._C.{name}": partial(_refuse, name) for name in names}


def _refuse(name: str, *_args: object) -> NoReturn:
    raise UnansweredError(f"the shield has no answer for torch._C.{name}")


@cache
def _arch_flags() -> str:
    """A constant of the build, read from its file: the call that returns it poisons fork."""
    folder = os.path.dirname(globals_of("torch")["__file__"])
    try:
        with (
            open(os.path.join(folder, "lib", "libtorch_python.so"), "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            (flags,) = set(_ARCH_FLAGS.findall(content))
    except (OSError, ValueError):
        raise UnansweredError("this build's list of architectures was not found") from None
    return str(flags.decode())
