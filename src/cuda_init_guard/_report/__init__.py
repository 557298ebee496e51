"""Reports: pure functions from a `Report` to text, one file for each format."""

import os
import sys
from importlib import import_module

from cuda_init_guard._model.report import Report
from cuda_init_guard._report import text
from cuda_init_guard._settings import Settings
from cuda_init_guard._system import files


def render(report: Report, form: str, style: text.Style = text.PLAIN) -> str:
    if form == "text":
        return text.render(report, style)
    return str(import_module(f"{__name__}.{form}").render(report))


def publish(report: Report, settings: Settings, *, verbose: bool = False) -> str:
    """Writes the files that the settings ask for. Returns the report if it went to no file."""
    if settings.format == "github" and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        from cuda_init_guard._report import github

        files.append(summary, github.summary(report))
    if not settings.output:
        return render(report, settings.format, text.Style.of(sys.stdout, verbose=verbose))
    files.write(settings.output, render(report, settings.format, text.Style(verbose=verbose)))
    return ""
