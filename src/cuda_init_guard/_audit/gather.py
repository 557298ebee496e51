"""How the top process of a run reads it, once the program has ended."""

import time
from collections.abc import Callable

from cuda_init_guard._audit.reader import Reader
from cuda_init_guard._run import Run
from cuda_init_guard._system import platform

# Helpers that end when their parent's pipe closes need a moment to notice.
GRACE_SECONDS = 3.0
_FORK_SECONDS = 0.2  # For a child whose pid nobody knows yet.


def gather(run: Run, folder: str, add: Callable[[Reader], object] = lambda reader: None) -> Reader:
    """Waits briefly for processes that are about to end. `add` gives what no file holds."""
    deadline = time.monotonic() + GRACE_SECONDS
    while True:
        reader = Reader(is_alive=platform.is_alive)
        reader.read_run(run, folder)
        add(reader)
        awaited = {doubt.pid for doubt in reader.doubts() if doubt.is_gap and doubt.pid is not None}
        running = [pid for pid in awaited if pid and platform.is_alive(pid)]
        if not (running or 0 in awaited) or (left := deadline - time.monotonic()) <= 0:
            return reader
        if running:
            platform.wait_for(running, left)
        else:
            time.sleep(_FORK_SECONDS)
