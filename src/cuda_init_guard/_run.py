"""The run that the processes of one tree share. Every armed start loads this file."""

import os

RUN_VARIABLE = "_CUDA_INIT_GUARD_RUN"
# How a process prints a finding as it happens: as a block, as one line, or not at all.
FULL, BRIEF, QUIET = "full", "brief", "quiet"


class Run:
    """What the processes of one tree share. Its `top` process gives the verdict, in its `mode`."""

    def __init__(
        self, name: str, top: str, printing: str, scratch: str, mode: str = "", folder: str = ""
    ) -> None:
        self.name, self.top, self.printing, self.scratch = name, top, printing, scratch
        self.mode = mode
        self.folder = folder  # In an audited run, where the top process reads the journals.

    @classmethod
    def new(cls, printing: str) -> "Run":
        name = os.urandom(8).hex()
        folders = [os.environ.get("TMPDIR"), os.environ.get("TEMP")]
        temporary = next((f for f in folders if f and os.path.isdir(f)), "/tmp")
        scratch = os.path.join(os.path.abspath(temporary), f"cuda-init-guard-{name}")
        return cls(name, _this_process(), printing, scratch)

    def nested(self) -> "Run":
        """A part of this run whose verdict this process gives too. Names are read by prefix."""
        name = f"{self.name}-{os.urandom(4).hex()}"
        return Run(name, _this_process(), self.printing, self.scratch, folder=self.folder)

    @classmethod
    def from_text(cls, text: str) -> "Run | None":
        parts = [part.replace("%7C", "|").replace("%25", "%") for part in text.split("|")]
        return cls(*parts) if len(parts) == 6 else None

    def __str__(self) -> str:
        parts = self.name, self.top, self.printing, self.scratch, self.mode, self.folder
        return "|".join(part.replace("%", "%25").replace("|", "%7C") for part in parts)

    @property
    def started_here(self) -> bool:
        return self.top == _this_process()

    @property
    def top_can_read_us(self) -> bool:
        from cuda_init_guard._system.platform import is_alive

        pid, _, host = self.top.partition("@")
        return host == _this_process().partition("@")[2] and pid.isdecimal() and is_alive(int(pid))

    @property
    def follows_programs(self) -> bool:
        """`check` and pytest, the quiet ones, leave alone the programs that a process starts."""
        return self.printing != QUIET

    def make_scratch(self) -> str:
        """Raises OSError where the folder is somebody else's, or somebody else can change it."""
        try:  # noqa: SIM105  # An armed start does without contextlib.
            os.mkdir(self.scratch, 0o700)
        except FileExistsError:
            pass
        status = os.lstat(self.scratch)  # Windows keeps temporary folders private.
        if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            raise PermissionError(0, "another user can change it", self.scratch)
        return self.scratch

    def clean_up(self) -> None:
        is_nested = "-" in self.name
        if not is_nested and os.path.isdir(self.scratch):
            import shutil

            shutil.rmtree(self.scratch, ignore_errors=True)


def _this_process() -> str:
    return f"{os.getpid()}@{os.uname().nodename if hasattr(os, 'uname') else ''}"
