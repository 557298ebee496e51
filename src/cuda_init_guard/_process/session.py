"""One armed process: its settings, its place in a run, and the guard that it wakes on demand."""

import os
import sys

from cuda_init_guard._base import SetupError
from cuda_init_guard._watch.imports import ImportWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from cuda_init_guard._journal import Run
    from cuda_init_guard._journal.writer import Writer
    from cuda_init_guard._process.guard import Guard
    from cuda_init_guard._settings import Settings

current: "Session | None" = None


class Session:
    """Until torch, ctypes or an extension loads nothing can touch CUDA, and the guard sleeps."""

    def __init__(self, settings: "Settings", run: "Run") -> None:
        self.settings = settings
        self.run = run
        self.temporary = False  # Armed only for the length of a forbid() block.
        self.checked_packages: tuple[str, ...] = ()
        self.guard: Guard | None = None
        self.undo: list[Callable[[], object]] = []
        self._journal: Writer | None = None
        self._waking = False
        self.imports = ImportWatch(self._before_import, self._after_import)

    def start(self) -> "Session":
        global current
        self.configure(self.settings)
        current = self
        self.undo.append(self.imports.remove)
        if not self.imports.install() or "torch" in sys.modules or "ctypes" in sys.modules:
            self.wake()
        if ":" in self.settings.until:
            self.wake()
        return self

    def configure(self, settings: "Settings") -> None:
        if settings.baseline:  # A broken file must stop the program now, not at its first finding.
            from cuda_init_guard._policy.baseline import read

            read(settings.baseline)
        if settings.cards:
            self._simulate(settings.cards)
        self.settings = settings
        if settings.journal and not (self._journal and self._journal.folder == settings.journal):
            self._journal = None
            self.journal.start()
            if self.guard:
                self.guard.recorder.replay()
        if self.guard:
            self.guard.window.aim(settings.until)

    def _simulate(self, cards: str) -> None:
        from cuda_init_guard._system.machine import CARDS_VARIABLE

        if cards == os.environ.get(CARDS_VARIABLE):
            return
        if "torch" in sys.modules or os.environ.get(CARDS_VARIABLE):
            raise SetupError("simulate-gpus must be set once, before torch is imported")
        from cuda_init_guard._simulate import build

        os.environ.update(build.variables(cards, os.environ))
        build.load()

    def export(self, variables: "Mapping[str, str]") -> None:
        """Sets variables for child processes, until the session is closed."""
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)

        def restore() -> None:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

        self.undo.append(restore)

    @property
    def journal(self) -> "Writer":
        if not self._journal:
            from cuda_init_guard._journal.writer import Writer

            folder = self.settings.journal or self.run.scratch
            self._journal = Writer(folder, self.run.name, self.run.scratch)
        return self._journal

    def wake(self) -> "Guard":
        if not self.guard:
            self._waking = True
            from cuda_init_guard._process.guard import Guard

            if not self.guard:  # Another thread may have been quicker.
                self.guard = Guard(self)
                self.undo.append(self.guard.stop)
                self.guard.start()
        return self.guard

    def close(self) -> None:
        global current
        current = None
        while self.undo:
            self.undo.pop()()
        if self.run.started_here:
            self.run.clean_up()

    def _before_import(self, name: str, native: bool) -> None:
        if not self._waking and (native or name == "torch"):
            self.wake()
        if self.guard:
            self.guard.native.probe()

    def _after_import(self, name: str, file: str) -> None:
        if not self._waking and name == "ctypes":
            self.wake()
        if self.guard:
            self.guard.imported(name, file)
