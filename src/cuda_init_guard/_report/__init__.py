"""Reports: pure functions from a `Report` to text, one file for each format."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from cuda_init_guard._report import text

if TYPE_CHECKING:
    from cuda_init_guard._model.report import Report
    from cuda_init_guard._settings import Settings


def render(report: Report, form: str, style: text.Style = text.PLAIN) -> str:
    if form == "text":
        from cuda_init_guard._report import whole

        return whole.render(report, style)
    return str(import_module(f"{__name__}.{form}").render(report))


def publish(
    report: Report, settings: Settings, *, verbose: bool = False, stream: object = None
) -> str:
    """Writes the files that the settings ask for. Returns the report if it went to no file."""
    from cuda_init_guard._system import files

    if settings.format == "github" and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        from cuda_init_guard._report import github

        files.append(summary, github.summary(report))
    if settings.format == "html":
        from cuda_init_guard._report import html

        html.stamp(report)
    if not settings.output:
        return render(report, settings.format, text.Style.of(stream or sys.stdout, verbose=verbose))
    files.write(settings.output, render(report, settings.format, text.Style(verbose=verbose)))
    return ""
