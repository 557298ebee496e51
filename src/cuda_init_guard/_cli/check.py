"""`cuda-init-guard check`."""

import argparse
import os
import sys

from cuda_init_guard import stateless
from cuda_init_guard._base import SetupError
from cuda_init_guard._cli import common
from cuda_init_guard._report.text import printable
from cuda_init_guard._system import platform
from cuda_init_guard._tools.check import evidence, modules, optional, passes, remedies
from cuda_init_guard._tools.check.jobs import Job
from cuda_init_guard._tools.check.progress import Progress

_MOST_WORKERS = 8  # Each holds a copy of torch.
_LONGEST_TIMEOUT = 86400


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("modules", nargs="*", metavar="MODULE")
    add("-c", dest="code", metavar="CODE", action="append", default=[], help="check this code")
    add("-r", "--recursive", action="store_true", help="check each submodule on its own")
    add("-j", "--jobs", type=int, metavar="N", help="imports at a time (default: cores, up to 8)")
    add("--timeout", type=float, default=passes.TIMEOUT, metavar="SECONDS", help="for each import")
    add("--also-without-devices", action="store_true", help="import again with no GPU visible")
    add("--suggest", action="store_true", help="try remedies, and print a reproducer")
    common.add_settings(parser, without=["mode"])


def execute(options: argparse.Namespace) -> int:
    settings = common.load_settings(options)
    platform.require_posix("check")
    names = [modules.name_or_folder(text) for text in options.modules]
    listing = modules.Listing(names, settings.exclude) if options.recursive else None
    jobs = _jobs(options, names, listing)
    if not 0 < options.timeout <= _LONGEST_TIMEOUT:
        raise SetupError(f"--timeout must be above 0 and at most {_LONGEST_TIMEOUT} seconds")
    if options.jobs is not None and options.jobs < 1:
        raise SetupError("--jobs must be at least 1")
    if options.also_without_devices and not (settings.gpus or stateless.is_available()):
        raise SetupError(
            "--also-without-devices needs a GPU to compare with: add --simulate-gpus 1"
        )
    workers = options.jobs or min(os.cpu_count() or 1, _MOST_WORKERS)
    progress = Progress(sys.stderr).show
    with passes.runner_for(settings, options.timeout, workers, bool(listing), progress) as runner:
        outcomes = passes.import_all(runner, jobs, listing)
        extra = passes.without_devices(runner, outcomes) if options.also_without_devices else []
        report = evidence.gather([*outcomes, *extra], settings, listing.gaps if listing else [])
        report.conditions["imports"] = len(outcomes)
        common.decide(report, settings, options)
        if options.suggest:
            remedies.suggest(runner, outcomes, report, settings)
    status = common.deliver(report, settings, options)
    for line in optional.lines_to_paste(outcomes, settings, options.recursive):
        print(printable(line), file=sys.stderr)
    return status


def _jobs(
    options: argparse.Namespace, names: list[str], listing: modules.Listing | None
) -> list[Job]:
    packages = sorted({name.partition(".")[0] for name in names})
    if options.exclude and not options.recursive:
        raise SetupError("--exclude needs --recursive")
    checked = listing.names if listing else dict.fromkeys(names)
    jobs = [Job(name, packages=packages) for name in checked]
    jobs += [Job(code=code, packages=packages) for code in options.code if code.strip()]
    if not jobs:
        cause = "every module is excluded" if names else "name a MODULE, or give -c CODE"
        raise SetupError(f"nothing to check: {cause}")
    return jobs
