"""One armed process: its settings, its place in a run, and the guard that it wakes on demand."""

import os
import sys
from _thread import get_ident

from cuda_init_guard._watch import ImportWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from cuda_init_guard._audit.journal import Writer
    from cuda_init_guard._process.guard import Guard
    from cuda_init_guard._process.life import Life
    from cuda_init_guard._run import Run
    from cuda_init_guard._settings import Settings

current: "Session | None" = None


class Session:
    """Until torch, ctypes or an extension loads nothing can touch CUDA, and the guard sleeps."""

    def __init__(self, settings: "Settings", run: "Run") -> None:
        self.settings = settings
        self.run = run
        self.temporary = False  # Armed only for the length of a forbid() or shield() block.
        self.checked_packages: tuple[str, ...] = ()
        self.undo: list[Callable[[], object]] = []
        self.conclude: Callable[[Session], int] | None = None  # Gives the status to end with.
        self.imports = ImportWatch(self._before_import, self._after_import)
        self._guards: list[Guard] = []  # Threads may each make one. The first is the one.
        self._waking: set[int] = set()
        self._journal: Writer | None = None
        self._life: Life | None = None
        self._ended = self._cannot_wake = False

    @property
    def guard(self) -> "Guard | None":
        return self._guards[0] if self._guards else None

    @property
    def keeps_evidence(self) -> bool:
        """Whether anybody will ask if this process was watched to its end."""
        return bool(self.run.folder or self.settings.wants_verdict)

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
        if settings.gpus:
            self._simulate(settings.gpus)
        self.settings = settings
        if self._journal:
            self._journal.move(self.run, settings.journal)
        if self.keeps_evidence:
            self._follow_life()
            if settings.journal or not self.run.started_here:  # The top one knows it was armed.
                self.journal.start()
        if self.guard:
            self.guard.reconfigure()

    def _simulate(self, gpus: str) -> None:
        from cuda_init_guard._base import SetupError
        from cuda_init_guard._system.machine import GPUS_VARIABLE

        if gpus == os.environ.get(GPUS_VARIABLE):
            return
        if "torch" in sys.modules or os.environ.get(GPUS_VARIABLE):
            raise SetupError("simulate-gpus must be set once, before torch is imported")
        from cuda_init_guard._simulate import build

        os.environ.update(build.variables(gpus, os.environ))
        build.load()

    def export(self, variables: "Mapping[str, str]") -> None:
        """Sets variables for child processes, until the session is closed."""
        before = {n: os.environ.get(n) for n in variables if os.environ.get(n) != variables[n]}
        os.environ.update(variables)

        def restore() -> None:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

        if before:
            self.undo.append(restore)

    @property
    def journal(self) -> "Writer":
        if not self._journal:
            from cuda_init_guard._audit.journal import Writer

            self._journal = self._journal or Writer(self.run, self.settings.journal)
        return self._journal

    def _follow_life(self) -> None:
        if not self._life:
            from cuda_init_guard._process.life import Life

            self._life = Life(self)
            self.undo.append(self._life.watch.remove)

    def wake(self) -> "Guard":
        """A thread never counts on another to finish this: it could run ahead of the guard."""
        if not self._guards:
            self._waking.add(get_ident())
            try:
                from cuda_init_guard._system.interruptions import HandlersPostponed

                with HandlersPostponed():
                    self._make_guard()
            finally:
                self._waking.discard(get_ident())
        return self._guards[0]

    def _make_guard(self) -> None:
        from cuda_init_guard._process.guard import Guard

        self._guards.append(guard := Guard(self))
        if guard is self._guards[0]:
            self._follow_life()
            self.undo.append(guard.stop)
            guard.start()

    def _wake_inside_import(self) -> None:
        if self._guards or self._cannot_wake or get_ident() in self._waking:
            return
        try:
            self.wake()
        except Exception as error:
            from cuda_init_guard._system.interruptions import pass_on_interruption
            from cuda_init_guard._system.streams import say

            pass_on_interruption(error)
            self._cannot_wake = True
            text = f"The guard could not start, and watches nothing: {error!r}"
            say(f"cuda-init-guard: {text}\n")
            self.journal.append(gap=text)

    def forked(self, parent: int) -> None:
        self._ended = False
        self._journal = self.journal.forked(parent)
        if self.keeps_evidence:
            self._journal.start()

    def end(self, how: str = "exit", *, concluding: bool = True) -> int:
        """The last look and the last record. Returns the status that the verdict asks for."""
        if self._ended:
            return 0
        self._ended = True
        if self.guard:
            self.guard.finish()
            self.guard.native.stop()  # What Python frees on its way out is no use of CUDA.
        if self._journal:
            self._journal.end(how)
        return self.conclude(self) if self.conclude and concluding else 0

    def resume(self) -> None:
        """For an end that did not come, as when an exec fails."""
        self._ended = False
        if self.guard:
            self.guard.reconfigure()
        if self._journal:
            self._journal.end("")

    def close(self) -> None:
        global current
        current = None
        if self.guard:
            self.guard.recorder.flush()
        if self._journal:
            self._journal.end()
        while self.undo:
            self.undo.pop()()
        if self.run.started_here:
            self.run.clean_up()

    def _before_import(self, name: str, native: bool) -> None:
        if native or name == "torch":
            self._wake_inside_import()
        if self._guards:
            self._guards[0].native.probe()

    def _after_import(self, name: str, file: str) -> None:
        if name == "ctypes":
            self._wake_inside_import()
        elif name == "_posixsubprocess" and self._life:
            self._life.watch.hook_subprocess()
        if self._guards:
            self._guards[0].imported(name, file)
