"""`check_import`, for programs and for the pytest fixture."""

import sys
from collections.abc import Mapping
from typing import Any

from cuda_init_guard._model.report import Report
from cuda_init_guard._policy import check_baseline, judge
from cuda_init_guard._settings import Settings, load
from cuda_init_guard._settings.options import parse
from cuda_init_guard._tools.check import evidence, optional, passes
from cuda_init_guard._tools.check.jobs import Job
from cuda_init_guard._tools.check.modules import module_name


def check_import(module: str, arguments: Mapping[str, Any], base: Settings | None = None) -> Report:
    arguments = dict(arguments)
    timeout = float(arguments.pop("timeout", passes.TIMEOUT))
    given = parse(arguments, lambda key: f"check_import({key}=...)")
    # A surrounding run's `until` and journal are about that run, not about this import.
    inherited = (base or load({})).changed(until=None, journal=None)
    settings = Settings(inherited.given | given)
    check_baseline(settings, updating=False)
    path = [str(folder) for folder in sys.path]
    job = Job(module_name(module), packages=[module.partition(".")[0]], path=path)
    with passes.runner_for(settings, timeout) as runner:
        outcomes = passes.import_all(runner, [job])
        report = judge(evidence.gather(outcomes, settings), settings)
    report.unused = []  # One import says nothing about the project's other entries.
    if report.gaps:
        lines = *report.gaps, *optional.lines_to_paste(outcomes, settings, recursive=False)
        error = RuntimeError("could not check: " + "\n".join(lines))
        error.findings = report.findings  # type: ignore[attr-defined]
        raise error
    return report
