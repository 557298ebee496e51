"""The passes of a check: the import itself, a traced repeat, and a repeat with no devices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from cuda_init_guard._run import QUIET
from cuda_init_guard._settings import Settings
from cuda_init_guard._system import platform
from cuda_init_guard._tools import launch
from cuda_init_guard._tools.check.evidence import read_journals
from cuda_init_guard._tools.check.jobs import Job, Outcome
from cuda_init_guard._tools.check.modules import Listing
from cuda_init_guard._tools.check.runner import Progress, Runner

TIMEOUT = 120.0
# The processes only record. Policy is applied to the merged findings, by the caller.
WATCHING = ("until", "simulate-gpus", "simulate-capability", "shield", "precise")


@contextmanager
def runner_for(
    settings: Settings,
    timeout: float = TIMEOUT,
    workers: int = 1,
    share: bool = False,
    progress: Progress = lambda done, total, module: None,
) -> Iterator[Runner]:
    platform.require_posix("check")
    if settings.journal:
        launch.check_journal_folder(settings.journal)
    watching = Settings({name: settings.given[name] for name in WATCHING if name in settings.given})
    with launch.new_run(QUIET) as run:
        environment = launch.guarded_environment(watching, run)
        yield Runner(environment, run.scratch, timeout, workers, share, progress)


def import_all(
    runner: Runner, jobs: Sequence[Job], listing: Listing | None = None
) -> list[Outcome]:
    """With a `listing`, also the modules that only come to light as their packages run."""
    outcomes = latest = runner.run(jobs)
    while listing and (more := listing.learn(outcome.result.paths for outcome in latest)):
        latest = runner.run([Job(name, packages=jobs[0].packages) for name in more])
        outcomes = outcomes + latest
    return _with_lines(runner, outcomes)


def _with_lines(runner: Runner, outcomes: list[Outcome]) -> list[Outcome]:
    """Where only a culprit's file is known, imports again and traces that file."""
    findings = cache(lambda journals: read_journals(journals).findings)
    vague: dict[int, None] = {}
    files = set()
    for place, outcome in enumerate(outcomes):
        for site in (finding.culprit for finding in findings(outcome.journals)):
            if not site.line and site.file.endswith((".py", ">")):
                vague[place] = None
                files.add(site.file)
    repeats = runner.run([outcomes[place].job._replace(traced=sorted(files)) for place in vague])
    for place, repeat in zip(vague, repeats, strict=True):
        # A module may behave otherwise the second time. The first finding then stands.
        before, after = (len(findings(o.journals)) for o in (outcomes[place], repeat))
        if after >= before and bool(repeat.failure) == bool(outcomes[place].failure):
            outcomes[place] = repeat._replace(job=outcomes[place].job)
    return outcomes


def without_devices(runner: Runner, outcomes: Sequence[Outcome]) -> list[Outcome]:
    empty = {"CUDA_VISIBLE_DEVICES": ""}
    jobs = [o.job._replace(variables=empty, expect_failure=True) for o in outcomes if not o.failure]
    failed = [outcome for outcome in runner.run(jobs) if outcome.failure]
    # An exception is a finding by now. A crash or a hang names no line, and stays a failure.
    return [
        o._replace(failure="" if o.result.error else f"(no devices) {o.failure}") for o in failed
    ]
