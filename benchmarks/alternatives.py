"""The guard beside what people use without it, on the library corpus, with simulated GPUs.

Each method returns (its sample, whether it raised an alarm, the lines that it named).
"""

import json
import re
import shutil
import statistics

from benchmarks.timing import measure
from support import TESTS, load_toml, simulator_variables

PATCH = """
import faulthandler, sys, torch
original = torch.cuda._lazy_init
def lazy_init():
    print("Stack (", file=sys.stderr, flush=True)
    faulthandler.dump_traceback(all_threads=False)
    original()
torch.cuda._lazy_init = lazy_init
"""
ASSERTION = "\nimport torch; assert not torch.cuda.is_initialized(), 'initialised'"
# The signal makes Python print its stack, so that gdb needs no debug symbols.
DUMP_ON_SIGNAL = "import faulthandler as f, signal; f.register(signal.SIGUSR1, all_threads=False)\n"
# A real runtime calls cuInit. The simulated one does not, but both come here, which is kept whole.
GDB = [
    "set debuginfod enabled off",
    "set breakpoint pending on",
    "tbreak freeze_device_list",
    "run",
]


def named_in_stacks(output):
    """The innermost line outside torch in each stack: the best reading that a person can make."""
    outside_torch = re.compile(r'site-packages/(?!torch/)(\S+)", line (\d+)')
    found = map(outside_torch.search, output.split("Stack (")[1:])
    return {f"{match[1]}:{match[2]}" for match in found if match}


def guard(project, code):
    settings = {"CUDA_INIT_GUARD_FORMAT": "json", "CUDA_INIT_GUARD_OUTPUT": "report.json"}
    sample = measure(project, project.interpreter, "-Xcuda_init_guard", "-c", code, env=settings)
    findings = json.loads(project.read("report.json"))["findings"]
    sites = [finding["culprit"] for finding in findings if finding["level"] == "error"]
    lines = {f"{site['file'].rpartition('site-packages/')[2]}:{site['line']}" for site in sites}
    return sample, bool(lines), lines


def patch(project, code):
    sample = measure(project, project.interpreter, "-c", PATCH + code)
    return sample, "Stack (" in sample.output, named_in_stacks(sample.output)


def assertion(project, code):
    sample = measure(project, project.interpreter, "-c", code + ASSERTION, statuses=(0, 1))
    return sample, "AssertionError: initialised" in sample.output, set()


def gdb(project, code):
    script = [f"--eval-command={line}" for line in (*GDB, "signal SIGUSR1")]
    program = "--args", project.interpreter, "-c", DUMP_ON_SIGNAL + code
    sample = measure(project, "gdb", "--batch", "--nx", *script, *program, statuses=(0, 1))
    assert "exited normally" in sample.output, sample.output
    return sample, "Stack (" in sample.output, named_in_stacks(sample.output)


METHODS = {
    "cuda-init-guard": guard,
    "a patch on `torch.cuda._lazy_init`": patch,
    "`assert not torch.cuda.is_initialized()`": assertion,
    "a gdb breakpoint on `cuInit`": gdb,
}


def rows(project):
    assert shutil.which("gdb"), "this part needs gdb"
    project.variables |= simulator_variables("9.0,9.0") | {"VLLM_NO_USAGE_STATS": "1"}
    corpus = list(load_toml(TESTS / "corpus.toml").values())
    culprits = [{*entry.get("errors", ()), *entry.get("with_gpu", ())} for entry in corpus]
    verdicts, costs = ({name: [] for name in METHODS} for _ in range(2))
    for entry in corpus:
        project.use(entry["environment"])
        unguarded = project, project.interpreter, "-c", entry["code"]
        plain = measure(*unguarded)
        for name, method in METHODS.items():
            sample, *verdict = method(project, entry["code"])
            costs[name].append(sample.cpu_seconds / plain.cpu_seconds)
            verdicts[name].append(verdict)
    harmful = sum(map(bool, culprits))
    yield "Method", "Harmful imports found", "Culprit lines named", "False alarms", "CPU time"
    for name in METHODS:
        results = list(zip(culprits, verdicts[name], strict=True))
        found = sum(alarm for truth, (alarm, _) in results if truth)
        named = sum(len(truth & lines) for truth, (_, lines) in results)
        false = sum(alarm for truth, (alarm, _) in results if not truth)
        yield (
            name,
            f"{found} of {harmful}",
            f"{named} of {sum(map(len, culprits))}",
            f"{false} of {len(corpus) - harmful}",
            f"{statistics.median(costs[name]):.2f}x",
        )
