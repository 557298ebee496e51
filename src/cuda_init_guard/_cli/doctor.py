"""`cuda-init-guard doctor`."""

import argparse
import json
import sys

from cuda_init_guard._cli import common
from cuda_init_guard._report.text import PLAIN, Style
from cuda_init_guard._settings.options import parse
from cuda_init_guard._system import files
from cuda_init_guard._system.machine import machine_gpus
from cuda_init_guard._tools.doctor import Check, examine

_COLOURS = {"ok": "", "note": "warning", "problem": "error"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", metavar="FORMAT", choices=("text", "json"), help="text or json")
    parser.add_argument("--output", metavar="FILE", help="write the report to this file")


def execute(options: argparse.Namespace) -> int:
    output = parse({"output": options.output}, lambda name: f"--{name}").get("output")
    checks = examine()
    problems = sum(check.status == "problem" for check in checks)
    if options.format == "json":
        rows = [check._asdict() | {"fix": check.fix or None} for check in checks]
        document = {"schema": 1, "conditions": {"gpus": machine_gpus()}, "checks": rows}
        report = json.dumps(document | {"problems": problems}, indent=2)
    else:
        style = PLAIN if output else Style.of(sys.stdout)
        lines = [line for check in checks for line in _lines(check, style)]
        report = "\n".join([*lines, "", f"{problems or 'no'} problem{'s' * (problems != 1)}"])
    if output:
        files.write(output, report + "\n")
    else:
        common.write(report + "\n")
    return int(problems > 0)


def _lines(check: Check, style: Style) -> list[str]:
    line = style.line(f"{check.status:<8} {check.name}: {check.detail}", _COLOURS[check.status])
    return [line, style.line(f"{'':<8} Fix: {check.fix}")] if check.fix else [line]
