"""Stand-ins for torch's descriptions of a GPU, which only its C++ can construct."""

from typing import Any
from uuid import UUID

from cuda_init_guard._shield.driver import Gpu

# What torch's repr shows after the name, where that release has the property.
_SHOWN = ("major", "minor", "total_memory", "multi_processor_count", "uuid")
_SHOWN_LATER = ("pci_bus_id", "pci_device_id", "pci_domain_id", "L2_cache_size")
_IN_MEGABYTES = ("total_memory", "L2_cache_size")


class Uuid:
    """Reads as `torch._C._CUuuid` does."""

    def __init__(self, raw: bytes) -> None:
        self.bytes = list(raw)

    def __str__(self) -> str:
        return str(UUID(bytes=bytes(self.bytes)))


class Properties:
    """Reads as `_CudaDeviceProperties` does, with the attributes that it has in this release."""

    __slots__ = ("__dict__", "_real")

    def __init__(self, gpu: Gpu, real: type | None) -> None:
        """`real` is torch's class, which a CPU-only build lacks."""
        self._real = real
        fields = gpu | {"uuid": Uuid(gpu["uuid"])}
        vars(self).update({k: v for k, v in fields.items() if not real or hasattr(real, k)})

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._real or Properties  # For isinstance().

    def __dir__(self) -> list[str]:
        return list(vars(self))

    def __repr__(self) -> str:
        fields = vars(self)
        shown = [
            f"{name}={fields[name] >> 20}MB" if name in _IN_MEGABYTES else f"{name}={fields[name]}"
            for name in _SHOWN + _SHOWN_LATER
            if name in fields
        ]
        return f"_CudaDeviceProperties(name='{fields['name']}', {', '.join(shown)})"
