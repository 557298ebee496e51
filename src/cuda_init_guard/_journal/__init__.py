"""The journal: what each process records, and the run that the processes of a tree share.

Every armed interpreter imports this file, so it imports nothing but `os`.
"""

import os

RUN_VARIABLE = "_CUDA_INIT_GUARD_RUN"
# How a process prints a finding as it happens: as a block, as one line, or not at all.
FULL, BRIEF, QUIET = "full", "brief", "quiet"


class Run:
    """What the processes of one tree share. Its `top` process gives the verdict."""

    def __init__(self, name: str, top: str, printing: str, scratch: str) -> None:
        self.name, self.top, self.printing, self.scratch = name, top, printing, scratch

    @classmethod
    def new(cls, printing: str) -> "Run":
        name = os.urandom(8).hex()
        folders = [os.environ.get("TMPDIR"), os.environ.get("TEMP")]
        temporary = next((f for f in folders if f and os.path.isdir(f)), "/tmp")
        scratch = os.path.join(os.path.abspath(temporary), f"cuda-init-guard-{name}")
        return cls(name, _this_process(), printing, scratch)

    @classmethod
    def from_text(cls, text: str) -> "Run | None":
        parts = text.split("|", 3)
        return cls(*parts) if len(parts) == 4 else None

    def __str__(self) -> str:
        return "|".join((self.name, self.top, self.printing, self.scratch))

    @property
    def started_here(self) -> bool:
        return self.top == _this_process()

    def clean_up(self) -> None:
        if os.path.isdir(self.scratch):
            import shutil

            shutil.rmtree(self.scratch, ignore_errors=True)


def _this_process() -> str:
    return f"{os.getpid()}@{os.uname().nodename if hasattr(os, 'uname') else ''}"
