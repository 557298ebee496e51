"""Runs jobs in parallel, and does only once what their imports have in common.

`import a.b` begins with `import a`. If that fails, or loads `a.b` too, the two are the same import.
Otherwise `a.b` goes on in a copy of the process that imported `a`.
"""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cuda_init_guard._system import platform
from cuda_init_guard._tools.check.evidence import read_journals
from cuda_init_guard._tools.check.jobs import JOURNAL, Job, Outcome, prefixes
from cuda_init_guard._tools.check.steps import Copy, Fresh, Step

Progress = Callable[[int, int, str], None]  # Done, total, and a module that is under way.
_POLL_SECONDS = 0.005


class Runner(NamedTuple):
    """How the jobs of one check are run."""

    environment: Mapping[str, str]
    scratch: str
    timeout: float
    workers: int
    share: bool
    progress: Progress

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        """The jobs must differ in their module or code alone. No process is left afterwards."""
        batch = _Batch(self, jobs)
        try:
            return batch.run()
        finally:
            batch.release(keep=set())


class _Turn(NamedTuple):
    """A job that can start, and the step that it can be a copy of."""

    place: int
    base: Step | None
    strict: bool = False  # It gets a fresh interpreter, whatever that costs.


class _Batch:
    """The state of one `Runner.run`."""

    def __init__(self, runner: Runner, jobs: Sequence[Job]) -> None:
        self._runner, self._jobs = runner, jobs
        self._outcomes: dict[int, Outcome] = {}
        self._below: dict[int, list[str]] = {place: [] for place in range(len(jobs))}
        self._children: dict[int | None, list[int]] = {place: [] for place in (None, *self._below)}
        places = {job.module: place for place, job in enumerate(jobs) if runner.share}
        for place, job in enumerate(jobs):
            above = [places[name] for name in prefixes(job.module)[:-1] if name in places]
            self._children[above[-1] if above else None].append(place)
            for ancestor in above:
                self._below[ancestor].append(job.module)
        # A stack: going deep first keeps few processes waiting.
        self._waiting = [_Turn(place, None) for place in reversed(self._children[None])]
        self._running: dict[Step, _Turn | None] = {}  # None for one that only imports torch.
        self._alive: list[Step] = []
        self._torch_is_used = False
        self._with_torch: dict[Step | None, Step] = {}  # A base -> its copy that imports torch.

    def run(self) -> list[Outcome]:
        while self._waiting or self._running:
            while len(self._running) < self._runner.workers and self._start_next():
                pass
            self._report_progress()
            done = [step for step in self._running if step.is_done()]
            for step in done:
                self._finish(step, self._running.pop(step))
            if done:
                self.release(keep=self._needed())
            else:
                time.sleep(_POLL_SECONDS)
        self._report_progress()
        return [self._outcomes[place] for place in range(len(self._jobs))]

    def _report_progress(self) -> None:
        module = next((step.job.module for step in self._running), "")
        self._runner.progress(len(self._outcomes), len(self._jobs), module)

    def _start_next(self) -> bool:
        if not self._waiting:
            return False
        turn = self._waiting[-1]
        job, base = self._jobs[turn.place]._replace(below=self._below[turn.place]), turn.base
        if job.module and not turn.strict and self._lacks_torch(base):
            if base not in self._with_torch:
                preload = job._replace(module="torch", below=[job.module])
                self._with_torch[base] = self._start(preload, base, None)
            if (warm := self._with_torch[base]) in self._running:
                return False
            base = warm if warm in self._alive else base
        self._start(job, base, self._waiting.pop())
        return True

    def _lacks_torch(self, base: Step | None) -> bool:
        """Once one module has imported torch, the others are likely to."""
        return self._torch_is_used and not (base and base.result and base.result.has_torch)

    def _start(self, job: Job, base: Step | None, turn: _Turn | None) -> Step:
        place = job, self._runner.scratch, self._runner.timeout
        step = Copy(*place, base) if base else Fresh(*place, self._runner.environment)
        self._alive.append(step)
        self._running[step] = turn
        return step

    def _finish(self, step: Step, turn: _Turn | None) -> None:
        result = step.result
        if turn is None:
            if not (result and result.serves) or _is_eventful(step):
                self._end(step)
            return
        # Copying may itself cause a crash or a hang, and torch may have been imported too soon.
        preloaded = any(link in self._with_torch.values() for link in step.lineage())
        doubtful = step.base and (not result or (preloaded and result.configures_torch))
        if doubtful or not (result and result.serves):
            self._end(step)
        if doubtful:
            self._waiting.append(_Turn(turn.place, None, strict=True))
            return
        # Preloading would hide what torch's own modules do.
        if result and result.has_torch and "torch" not in step.job.packages:
            self._torch_is_used = self._runner.share and platform.can_fork_safely()
        outcome = step.outcome()
        base = step if step in self._alive else turn.base
        self._settle(turn.place, outcome, set(outcome.result.loaded), base)

    def _settle(self, place: int, outcome: Outcome, loaded: set[str], base: Step | None) -> None:
        self._outcomes[place] = outcome._replace(job=self._jobs[place])
        for child in reversed(self._children[place]):
            if outcome.failure or self._jobs[child].module in loaded:
                self._settle(child, outcome, loaded, base)
            else:
                self._waiting.append(_Turn(child, base))

    def _needed(self) -> set[Step]:
        bases = {turn.base for turn in self._waiting} | {None, *self._running}
        needed = {link for base in bases if base for link in base.lineage()}
        return needed | {
            warm for base, warm in self._with_torch.items() if not base or base in needed
        }

    def release(self, keep: set[Step]) -> None:
        for step in [step for step in reversed(self._alive) if step not in keep]:
            self._end(step)

    def _end(self, step: Step) -> None:
        self._alive.remove(step)
        step.close()


def _is_eventful(step: Step) -> bool:
    """Whether importing torch touched CUDA, as a plugin of torch's may."""
    report = read_journals([os.path.join(step.folder, JOURNAL)])
    return bool(report.findings or report.gaps)
