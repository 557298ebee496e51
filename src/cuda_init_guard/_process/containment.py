"""Keeps the guard's own work, and its faults, away from the program."""

from _thread import _local
from collections.abc import Callable
from typing import Any

from cuda_init_guard._base import EarlyCudaInitError
from cuda_init_guard._system.interruptions import pass_on_interruption


class _ThreadState(_local):
    """Calls made inside a touch, by torch or by the guard, belong to that touch."""

    busy = False


class Containment:
    """Runs the guard's code. A fault in it becomes a gap in the report, not the program's crash."""

    def __init__(self, gap: Callable[[str], None]) -> None:
        self._gap = gap
        self.thread = _ThreadState()
        self.running = True

    def run(self, action: Callable[..., Any], *args: Any) -> Any:
        was_busy, self.thread.busy = self.thread.busy, True
        try:
            return action(*args) if self.running else None
        except EarlyCudaInitError:
            raise
        except Exception as error:
            pass_on_interruption(error)
            self._gap(f"The guard failed, and may have missed a touch: {error!r}")
        finally:
            self.thread.busy = was_busy
