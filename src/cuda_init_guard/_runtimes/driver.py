"""Asks the CUDA driver whether it has been started, without starting or loading it."""

from __future__ import annotations

import os
import sys

from cuda_init_guard._system.interruptions import pass_on_interruption

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LIBRARY = "libcuda.so.1"
_SUCCESS, _NO_DEVICE = 0, 100


class DriverProbe:
    """Finds the driver once somebody else has loaded it, and asks it from then on."""

    def __init__(self) -> None:
        self._count: Any = None
        self._driver: Any = None
        self._result: Any = None
        self._flags: Any = None
        self._supported = sys.platform.startswith("linux")
        self._installed = True
        self._modules_at_last_look = 0
        self.has_devices = False

    def started(self, *, thorough: bool = False) -> bool:
        """Before `cuInit`, `cuDeviceGetCount` answers NOT_INITIALIZED and starts nothing."""
        if not self._count and not (self._supported and self._look(thorough)):
            return False
        status = self._count(self._result)
        self.has_devices = status == _SUCCESS
        return status in (_SUCCESS, _NO_DEVICE) or self._start_has_failed()

    def _start_has_failed(self) -> bool:
        """After a `cuInit` that found no GPU, only this call stops answering NOT_INITIALIZED."""
        exchange = getattr(self._driver, "cuThreadExchangeStreamCaptureMode", None)
        self._result[0] = 0
        # The second exchange puts the thread's mode back.
        return bool(exchange and exchange(self._result) == exchange(self._result) == _SUCCESS)

    def contexts(self) -> list[int]:
        """The GPUs on which this process holds a primary context."""
        if not (self.started() and self.has_devices):
            return []
        state, active = self._driver.cuDevicePrimaryCtxGetState, self._result
        return [
            gpu
            for gpu in range(self._result[0])
            if state(gpu, self._flags, active) == _SUCCESS and active[0]
        ]

    def _look(self, thorough: bool) -> bool:
        # A failed look-up takes 35 us: too much for each import on a machine with no driver.
        # There only a load by full path can bring one, so it is enough to look now and then.
        patience = 0 if thorough else 250
        if not self._installed and len(sys.modules) <= self._modules_at_last_look + patience:
            return False
        self._modules_at_last_look = len(sys.modules)
        try:
            import ctypes

            # PyDLL keeps the GIL, so that looking does not reorder the program's threads.
            driver = ctypes.PyDLL(_LIBRARY, os.RTLD_NOLOAD | os.RTLD_LAZY)
            count = driver.cuDeviceGetCount
        except ImportError:
            self._supported = False
        except AttributeError:
            pass  # ctypes is still being imported.
        except OSError as error:
            pass_on_interruption(error)
            # glibc names the library only when it cannot find the file.
            self._installed = _LIBRARY not in str(error)
        else:
            self._result, self._flags = (ctypes.pointer(ctypes.c_int()) for _ in range(2))
            self._driver, self._count = driver, count
        return bool(self._count)
