"""A child that has imported a package stays, so that its submodules need not import it again."""

import ctypes
import json
import os
import sys
from contextlib import suppress

from cuda_init_guard._process import Session
from cuda_init_guard._system import copies, platform
from cuda_init_guard._system.machine import machine_gpus
from cuda_init_guard._tools.check.jobs import OUTPUT, PID, REQUESTS, send

_SUCCESS, _NOT_INITIALIZED = 0, 3


def faithful_fork(session: Session) -> copies.Fork | None:
    """A way to copy this process that an import in the copy cannot tell, if there is one."""
    if not platform.can_fork_safely() or len(sys._current_frames()) > 1:
        return None
    if session.wake().untouched:
        return copies.plain_fork()
    if machine_gpus() == "real":  # Part of a real driver's state is in the kernel.
        return None
    fork = copies.silent_fork()
    return fork if fork and copies.holds_in_copy(fork, lambda: _cuda_works(session)) else None


def _cuda_works(session: Session) -> bool:
    """Asks as a program would, and unwatched. Having no GPU is no sign of the copy."""
    session.close()
    with suppress(OSError):
        status = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuInit(0)
        # A real GPU may have no device file that gives it away.
        if status == _NOT_INITIALIZED or (status == _SUCCESS and machine_gpus() != "simulated"):
            return False
    try:
        if cuda := sys.modules.get("torch.cuda"):
            cuda.init()
    except Exception as error:
        return "fork" not in str(error)
    return True


def serve(folder: str, fork: copies.Fork) -> str:
    """Returns in each copy, with the folder of its job. Here it returns "" when no more come."""
    running: list[int] = []
    with open(os.path.join(folder, REQUESTS), encoding="ascii") as requests:
        for line in requests:
            if (pid := fork()) < 0:
                break
            if pid == 0:
                requested: str = json.loads(line)
                copies.detach(os.path.join(requested, OUTPUT))
                send(requested, PID, os.getpid())
                return requested
            running = [*copies.reap(running), pid]
    return ""
