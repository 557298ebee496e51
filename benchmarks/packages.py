"""`check --recursive` on real packages, against one import and against fresh interpreters."""

import json
import random

from benchmarks.timing import measure
from support import python_of

SIMULATED = ("--simulate-gpus=2",)
# transformers loads almost nothing by itself, so each model pays for its own imports. One stands
# for its 500.
BERT = "transformers.models.bert"
# Package, the import to compare with, flags, and the limit.
CHECKS = [
    ("peft", "peft", (), "4x"),
    ("peft", "peft", SIMULATED, "4x"),
    ("accelerate", "accelerate", SIMULATED, ""),
    (BERT, f"{BERT}.modeling_bert", SIMULATED, ""),
]
SAMPLE = 2  # From each of two kinds of module.


def check(project, *arguments):
    flags = "--optional=*", "--jobs=2", "--format=json", "--output=report.json"
    command = python_of("peft"), "-m", "cuda_init_guard", "check", *flags, *arguments
    seconds = measure(project, *command, statuses=[0, 1, 2]).seconds
    return seconds, json.loads(project.read("report.json"))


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
        "Limit",
        "As fresh interpreters",
    )
    one_import = {}
    for package, module, flags, limit in CHECKS:
        seconds, report = check(project, "-r", package, *flags)
        if module not in one_import:  # After the check, which has warmed the disk's cache.
            one_import[module] = measure(
                project, python_of("peft"), "-c", f"import {module}"
            ).seconds
        modules = sample(package, report["findings"]) or [module]
        shared = by_line(report["findings"], modules)
        fresh = by_line(check(project, *modules, *flags)[1]["findings"], modules)
        assert shared.keys() == fresh.keys()
        assert all(entry in shared[line] for line, entries in fresh.items() for entry in entries)
        yield (
            f"`{' '.join([package, *flags])}`",
            report["conditions"]["imports"],
            f"{seconds:.1f}",
            f"`{module}`, {one_import[module]:.1f} s",
            f"{seconds / one_import[module]:.1f}x",
            limit,
            f"the same on {len(modules)} sampled modules",
        )
