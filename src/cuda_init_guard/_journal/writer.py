"""The writing half of the journal: one file of JSON lines for each process.

docs/clusters.md describes the format.
"""

from __future__ import annotations

import os

from cuda_init_guard._system.machine import host, machine_gpus
from cuda_init_guard._system.streams import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VERSION = 2
SUFFIX = ".jsonl"
MAX_RECORD_BYTES = 1 << 20


class Writer:
    """Appends each record at once, and keeps no file open: daemons close every descriptor."""

    def __init__(self, folder: str, run: str, scratch: str) -> None:
        self.folder = folder
        self.unwritten: list[dict[str, Any]] = []
        self.failure = ""
        self._run = run
        self._scratch = scratch
        self._paths: dict[int, str] = {}  # By pid, so that a forked child gets its own file.

    def start(self) -> None:
        """Creates the file, which proves to a reader that this process was armed."""
        try:
            self._path()
        except OSError as error:
            self._fail(error)

    def append(self, **record: Any) -> None:
        import json

        try:
            _append(self._path(), json.dumps(record, separators=(",", ":")))
        except OSError as error:
            if self._fail(error):
                self.append(**record)
            else:
                self.unwritten.append(record)

    def _path(self) -> str:
        pid = os.getpid()
        if pid not in self._paths:
            private = self.folder == self._scratch
            os.makedirs(self.folder, 0o700 if private else 0o777, exist_ok=True)
            name = f"{self._run}-{host()}-{pid}-{os.urandom(4).hex()}{SUFFIX}"
            path = os.path.join(self.folder, name)
            # Formatted by hand: importing `json` would double the cost of starting Python.
            fields = f'"host":"{host()}","pid":{pid},"gpus":"{machine_gpus()}"'
            _append(path, f'{{"journal":{VERSION},{fields}}}')
            self._paths.setdefault(pid, path)
        return self._paths[pid]

    def _fail(self, error: OSError) -> bool:
        """Marks the loss, and moves to the scratch folder. False if there is nowhere to go."""
        try:  # Cutting off the last newline needs no space, and readers see a torn file.
            path = self._paths.pop(os.getpid())
            os.truncate(path, os.path.getsize(path) - 1)
        except (KeyError, OSError):
            pass
        if not self.failure:
            self.failure = f"The journal in {self.folder} could not be written: {error.strerror}."
            say(f"cuda-init-guard: {self.failure}\n")
        if self.folder == self._scratch:
            return False
        self.folder = self._scratch
        self.append(gap=self.failure)
        return True


def _append(path: str, line: str) -> None:
    with open(path, "ab") as file:
        file.write(line.encode() + b"\n")
