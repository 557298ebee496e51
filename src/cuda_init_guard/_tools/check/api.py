"""`check_import`, for programs and for the pytest fixture."""

import sys
from collections.abc import Mapping
from typing import Any

from cuda_init_guard._base import SetupError
from cuda_init_guard._model.report import Report
from cuda_init_guard._policy.verdict import check_baseline, judge
from cuda_init_guard._settings import Settings
from cuda_init_guard._settings.options import is_dotted_name, parse
from cuda_init_guard._settings.sources import load
from cuda_init_guard._tools.check import passes
from cuda_init_guard._tools.check.jobs import Job


def module_name(text: object) -> str:
    if not isinstance(text, str) or not is_dotted_name(text) or text.endswith(".py"):
        raise SetupError(
            f"{text!r} is not a module name such as pkg.module. "
            "For a script, use: cuda-init-guard run -- python SCRIPT"
        )
    return text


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
        report = judge(passes.gather(passes.import_all(runner, [job]), settings), settings)
    report.unused = []  # One import says nothing about the project's other entries.
    if report.gaps:
        error = RuntimeError("could not check: " + "\n".join(report.gaps))
        error.findings = report.findings  # type: ignore[attr-defined]
        raise error
    return report
