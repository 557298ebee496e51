"""The passes of a check: the import itself, a traced repeat, and a repeat with no devices."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from cuda_init_guard._base import SetupError
from cuda_init_guard._journal import QUIET
from cuda_init_guard._model.report import Report
from cuda_init_guard._settings import Settings
from cuda_init_guard._tools import launch
from cuda_init_guard._tools.check.jobs import Job, Outcome, Runner, read

TIMEOUT = 120.0


@contextmanager
def runner_for(
    settings: Settings,
    timeout: float = TIMEOUT,
    workers: int = 1,
    fork: bool = False,
    progress: Callable[[int, int, str], None] = lambda done, total, module: None,
) -> Iterator[Runner]:
    if settings.journal:
        launch.check_journal_folder(settings.journal)
    # The processes only record. Policy is applied to the merged findings, here.
    names = ("until", "simulate-gpus", "simulate-capability")
    watching = Settings({name: settings.given[name] for name in names if name in settings.given})
    with launch.new_run(QUIET) as run:
        environment = launch.guarded_environment(watching, run)
        runner = Runner(environment, run.scratch, timeout, workers, fork, progress)
        try:
            yield runner
        finally:
            runner.close()


def import_all(runner: Runner, jobs: Sequence[Job]) -> list[Outcome]:
    outcomes = runner.run(jobs)
    vague = {place: files for place, o in enumerate(outcomes) if (files := _vague_files(o))}
    repeats = runner.run([replace(jobs[place], traced=files) for place, files in vague.items()])
    for place, repeat in zip(vague, repeats, strict=True):
        # A module may behave otherwise the second time. The first finding then stands.
        before, after = (len(read([o]).findings) for o in (outcomes[place], repeat))
        if after >= before and bool(repeat.failure) == bool(outcomes[place].failure):
            outcomes[place] = repeat._replace(job=jobs[place])
    return outcomes


def _vague_files(outcome: Outcome) -> list[str]:
    culprits = [finding.culprit for finding in read([outcome]).findings]
    return [site.file for site in culprits if not site.line and site.file.endswith((".py", ">"))]


def without_devices(runner: Runner, outcomes: Sequence[Outcome]) -> list[Outcome]:
    empty = {"CUDA_VISIBLE_DEVICES": ""}
    jobs = [replace(o.job, variables=empty, expect_failure=True) for o in outcomes if not o.failure]
    failed = [outcome for outcome in runner.run(jobs) if outcome.failure]
    # An exception is a finding by now. A crash or a hang names no line, and stays a failure.
    return [
        o._replace(failure="" if o.failure.startswith("raised") else f"(no devices) {o.failure}")
        for o in failed
    ]


def gather(outcomes: Sequence[Outcome], settings: Settings) -> Report:
    report = read(outcomes)
    failures: dict[str, list[str]] = {}
    for outcome in outcomes:
        if outcome.failure:
            failures.setdefault(outcome.failure, []).append(outcome.job.statement)
        elif not os.path.isdir(outcome.journal):
            failures.setdefault("left no journal", []).append(outcome.job.statement)
        if settings.journal and os.path.isdir(outcome.journal):
            try:
                shutil.copytree(outcome.journal, settings.journal, dirs_exist_ok=True)
            except OSError as error:
                raise SetupError(f"cannot write the journal {settings.journal}: {error}") from None
    for failure, statements in failures.items():
        first = statements[0].strip().replace("\n", "; ")[:80]
        others = f" (and {len(statements) - 1} more)" if statements[1:] else ""
        report.gaps.append(f"`{first}`{others} {failure}")
    report.unchecked = bool(report.gaps)
    return report
