"""`check --recursive` on real packages, against one import and against fresh interpreters."""

import json
import os
import random
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.timing import measure
from support import python_of

SIMULATED = ("--simulate-gpus=2",)
# To try a part of transformers, name the rest: PACKAGES_EXCLUDE="transformers.models.[c-z]*".
PART = tuple(f"--exclude={glob}" for glob in os.environ.get("PACKAGES_EXCLUDE", "").split())
# Environment, package, the import to compare with, flags, and the limit.
CHECKS = [
    ("peft", "peft", "import peft", (), "4x"),
    ("peft", "peft", "import peft", SIMULATED, "4x"),
    ("peft", "accelerate", "import accelerate", SIMULATED, ""),
    ("torch214", "transformers", "from transformers import Trainer", SIMULATED + PART, "60x, 4 GB"),
]
SAMPLE = 2  # From each of two kinds of module.


def check(project, python, *arguments):
    flags = "--optional=*", "--jobs=2", "--format=json", "--output=report.json"
    command = python, "-m", "cuda_init_guard", "check", *flags, *arguments
    seconds = measure(project, *command, statuses=[0, 1, 2]).seconds
    return seconds, json.loads(project.read("report.json"))


def megabytes_below(pid):
    """Of all its descendants. A page that copies share is counted once."""
    total = 0
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                with suppress(OSError, IndexError):
                    rollup = Path(f"/proc/{child}/smaps_rollup").read_text()
                    total += int(rollup.split("\nPss:")[1].split()[0]) / 1024
                total += megabytes_below(child)
    return total


@contextmanager
def memory_samples():
    samples, done = [0], threading.Event()

    def watch():
        while not done.wait(5):
            samples.append(megabytes_below(os.getpid()))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def sample(package, findings):
    """Modules with only the package's own findings, and modules that add to them."""
    reached = {module for finding in findings for module in finding["modules"]}
    adding = {module for f in findings if package not in f["modules"] for module in f["modules"]}
    kinds = sorted(reached - adding), sorted(adding)
    return [m for kind in kinds for m in random.Random(0).sample(kind, min(SAMPLE, len(kind)))]


def by_line(findings, modules):
    return {
        (f["rule"], f["culprit"]["file"], f["culprit"]["line"], module): f["entries"]
        for f in findings
        for module in set(f["modules"]) & set(modules)
    }


def rows(project):
    yield (
        "`check -r`",
        "Modules",
        "Seconds",
        "One import",
        "Ratio",
        "Memory",
        "Limit",
        "As fresh interpreters",
    )
    one_import = {}
    for environment, package, statement, flags, limit in CHECKS:
        python = python_of(environment)
        with memory_samples() as megabytes:
            seconds, report = check(project, python, "-r", package, *flags)
        if statement not in one_import:  # After the check, which has warmed the disk's cache.
            one_import[statement] = measure(project, python, "-c", statement).seconds
        modules = sample(package, report["findings"]) or [package]
        shared = by_line(report["findings"], modules)
        fresh = by_line(check(project, python, *modules, *flags[:1])[1]["findings"], modules)
        assert shared.keys() == fresh.keys()
        assert all(entry in shared[line] for line, entries in fresh.items() for entry in entries)
        yield (
            f"`{' '.join([package, *flags])}`",
            report["conditions"]["imports"],
            f"{seconds:.1f}",
            f"`{statement}`, {one_import[statement]:.1f} s",
            f"{seconds / one_import[statement]:.1f}x",
            f"{max(megabytes) / 1024:.1f} GB",
            limit,
            f"the same on {len(modules)} sampled modules",
        )
