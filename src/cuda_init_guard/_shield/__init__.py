"""Answers that start nothing: torch's own Python, run over what a helper process has seen."""

import mmap
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NoReturn

from cuda_init_guard._model.touch import INIT
from cuda_init_guard._runtimes import globals_of, parse_version
from cuda_init_guard._shield import owed
from cuda_init_guard._shield.replay import Replay
from cuda_init_guard._system.frames import TORCH, Stack, origin
from cuda_init_guard._system.gpus import (
    Driver,
    Gpu,
    MissingError,
    UnavailableError,
    find_driver,
    visible_gpus,
)
from cuda_init_guard._system.machine import machine_gpus

_NO_GPU = "No CUDA GPUs are available"
_NO_DRIVER = (
    "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU and installed "
    "a driver from http://www.nvidia.com/Download/index.aspx"
)
_ARCH_FLAGS = re.compile(rb"\0(sm_\d+[a-z]?(?: (?:sm|compute)_\d+[a-z]?)*)(?=\0)")
_DYNAMO = "torch._dynamo.device_interface"
# What torch's repr shows after the name, where that release has the property.
_SHOWN = ("major", "minor", "total_memory", "multi_processor_count", "uuid")
_SHOWN_LATER = ("pci_bus_id", "pci_device_id", "pci_domain_id", "L2_cache_size")
_IN_MEGABYTES = ("total_memory", "L2_cache_size")

_described: dict[str, "Properties"] = {}  # By UUID.


class UnansweredError(Exception):
    """The real call has to be made. The message says why."""


class AnsweredError(Exception):
    """The answer is an exception: the one that torch would have raised."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error

    def give(self) -> NoReturn:
        raise self.error


def sees_gpus() -> bool:
    """Whether this build could tell the caller of a GPU."""
    if globals_of("torch.version").get("cuda"):
        return True
    if machine_gpus() != "simulated":
        return False
    from cuda_init_guard._simulate import cpu_torch

    return not cpu_torch._asked_by_torch()


def answer(path: str, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> object:
    if globals_of("torch.version").get("hip"):
        raise UnansweredError("the shield knows no AMD GPU")
    replay = _Cuda().replay if sees_gpus() else Replay({})
    copy: Any = replay.view(function)
    if path.startswith("torch._C."):
        copy = replay.stand_ins.get(path, function)
    try:
        return copy(*args, **kwargs)
    except UnansweredError:
        raise
    except UnavailableError as error:
        raise UnansweredError(str(error)) from None
    except Exception as error:
        raise AnsweredError(error) from None


def ways_to_forget(stack: Stack) -> Iterator[Callable[[], object]]:
    """For the functions of torch's in `stack`, such as has_triton, that will keep their result."""
    for frame in stack:
        if origin(frame) == TORCH and frame.module in sys.modules:
            if clear := getattr(globals_of(frame.module).get(frame.function), "cache_clear", None):
                yield clear
            if frame.module == _DYNAMO:
                yield _forget_dynamos_gpus


def _forget_dynamos_gpus() -> None:
    globals_of(_DYNAMO).get("caching_worker_device_properties", {}).pop("cuda", None)


def _driver() -> Driver | None:
    if not sys.platform.startswith("linux"):
        raise UnansweredError("the shield asks the driver on Linux only")
    try:
        return find_driver()
    except MissingError:
        return None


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
        if owed.is_owed(INIT):
            self._seem_initialized()

    def _gpus(self) -> list[Gpu]:
        if (in_bad_fork := self._native.get("_cuda_isInBadFork")) and in_bad_fork():
            raise UnansweredError("CUDA was started before this process was forked")
        if not (driver := _driver()):
            return []
        if driver.cuda_major < (parse_version(self._build.get("cuda") or "") or (0, 0))[0]:
            raise UnansweredError("the driver is too old for this build of torch")
        gpus = visible_gpus()
        if gpus and (reason := owed.owe_driver()):
            raise UnansweredError(reason)
        return gpus

    def _count(self) -> int:
        return len(self._gpus())

    def _initialize(self) -> None:
        if not self._gpus():
            raise RuntimeError(_NO_GPU if _driver() else _NO_DRIVER)
        owed.owe_torch()
        self._seem_initialized()

    def _seem_initialized(self) -> None:
        """Counting now skips NVML, which counts otherwise than the driver under MIG."""
        self.replay.globals_of("torch.cuda")["_initialized"] = True

    def _current_device(self) -> int:
        self._initialize()
        return 0  # Choosing another would have started CUDA.

    def _properties(self, index: int) -> "Properties":
        if index >= len(gpus := self._gpus()):
            raise UnansweredError("NVML lists a GPU that the driver does not")
        new = Properties(gpus[index], index, self._native.get("_CudaDeviceProperties"))
        return _described.setdefault(gpus[index].uuid, new)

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


class _Uuid:
    """Stands in for `torch._C._CUuuid`."""

    def __init__(self, text: str) -> None:
        self._text, self.bytes = text, list(bytes.fromhex(text.replace("-", "")))

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"<torch._C._CUuuid object at {id(self):#x}>"

    def __eq__(self, other: object) -> bool:
        return type(other).__name__ in ("_Uuid", "_CUuuid") and str(other) == self._text

    def __hash__(self) -> int:
        return hash(self._text)


class Properties:
    """Stands in for `_CudaDeviceProperties`, which only torch's C++ can construct."""

    __slots__ = ("__dict__", "__weakref__", "_index", "_real")

    def __init__(self, gpu: Gpu, index: int, real: type | None) -> None:
        """It has the attributes of `real`, torch's class, which a CPU-only build lacks."""
        self._index, self._real = index, real
        names = {"name": gpu.name, "gcnArchName": gpu.name, "uuid": _Uuid(gpu.uuid[4:])}
        fields = names | dict(gpu.properties) | {"xcc_count": None}  # Only AMD's GPUs have those.
        vars(self).update({k: v for k, v in fields.items() if not real or hasattr(real, k)})

    def __getattr__(self, name: str) -> Any:
        """A property that a later torch has added comes from torch's own object."""
        if not name.startswith("_") and hasattr(self._real, name):
            owed.initialize(f"get_device_properties().{name}")
            cuda = globals_of("torch.cuda")
            for own in map(cuda["get_device_properties"], range(cuda["device_count"]())):
                if type(own) is self._real and self == own:
                    return getattr(own, name)
        raise AttributeError(f"'_CudaDeviceProperties' object has no attribute {name!r}")

    def __eq__(self, other: Any) -> bool:
        """torch has one object for each GPU, so its own, from after the start, is equal too."""
        if type(other) is not self._real:
            return self is other
        if "uuid" in vars(self):
            return bool(vars(self)["uuid"] == getattr(other, "uuid", None))
        describe = globals_of("torch.cuda")["_get_device_properties"]
        count = globals_of("torch._C")["_cuda_getDeviceCount"]()
        return self._index < count and describe(self._index) is other and other.name == self.name

    __hash__ = object.__hash__

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._real or Properties  # For isinstance().

    def __dir__(self) -> list[str]:
        return dir(self._real) if self._real else list(vars(self))

    def __repr__(self) -> str:
        fields = vars(self)
        shown = [
            f"{name}={fields[name] >> 20}MB" if name in _IN_MEGABYTES else f"{name}={fields[name]}"
            for name in _SHOWN + _SHOWN_LATER
            if name in fields
        ]
        return f"_CudaDeviceProperties(name='{fields['name']}', {', '.join(shown)})"
