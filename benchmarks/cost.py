"""What the guard costs a program, against the same program unguarded."""

import shutil
import sys
from functools import partial
from pathlib import Path

import cuda_init_guard
from benchmarks.timing import extra_memory, in_turn, measure, ratio
from support import python_of, simulator_variables

ARMED = {"CUDA_INIT_GUARD": "warn"}
STARTS, IMPORTS = 1000, 30
HOT_CALL = """
import contextlib, timeit, torch
def call():
    with contextlib.suppress(RuntimeError):  # With no GPU it raises.
        torch.cuda.current_device()
call()
timer = timeit.Timer(torch.cuda.current_device if torch.cuda.is_initialized() else call)
print(min(timer.repeat(500, 200)))
"""


def bare_python(project, name, *, installed):
    """A virtualenv with no other start-up hook, where the guard's share is largest."""
    measure(project, sys.executable, "-m", "venv", "--without-pip", name)
    [packages] = project.folder.glob(f"{name}/lib/*/site-packages")
    if installed:
        package = Path(cuda_init_guard.__file__).parent
        shutil.copytree(package, packages / package.name)
        shutil.copy(package.with_suffix(".pth"), packages)
    return project.folder / name / "bin/python"


def column(project, absent, installed, gpus):
    def run(python, code, **variables):
        return partial(measure, project, python, "-c", code, env=gpus | variables)

    def armed(python, code, rounds, **variables):
        return in_turn(run(python, code), run(python, code, **ARMED, **variables), rounds)

    count = "import sys; print(len(sys.modules))"
    added = int(run(installed, count)().output) - int(run(absent, count)().output)
    off = in_turn(run(absent, "pass"), run(installed, "pass"), STARTS)
    yield f"{ratio(off)}, {added} modules"
    yield ratio(armed(installed, "pass", STARTS))

    torch = python_of("torch214")
    pairs = armed(torch, "import torchvision", IMPORTS)
    yield f"{ratio(pairs)}, {extra_memory(pairs)}"
    pairs = armed(torch, "import probes", IMPORTS)
    assert "12 errors" in pairs[0][1].output
    yield ratio(pairs)
    yield ratio(armed(torch, HOT_CALL, IMPORTS // 2), lambda s: float(s.output.split()[-1]))

    samples, sizes = [], []
    for touches in (1_000, 1_000_000):
        journal = project.folder / "journal"
        variables = {"CUDA_INIT_GUARD_JOURNAL": str(journal), "N": str(touches)}
        samples.append(run(torch, "import loop", **ARMED, **variables)())
        sizes.append(sum(file.stat().st_size for file in journal.iterdir()))
        shutil.rmtree(journal)
    yield f"{extra_memory([samples])}, {sizes[1] - sizes[0]:+} bytes of journal"


def rows(project):
    project.modules(
        probes="import torch\n" + "torch.cuda.is_available()\n" * 12,
        loop="import os, torch\nfor _ in range(int(os.environ['N'])): torch.cuda.is_available()",
    )
    pythons = [bare_python(project, name, installed=name == "with") for name in ("sans", "with")]
    limits = {
        "installed and off, `python -c pass`": "1.02x, 0 modules",
        "armed, `python -c pass`": "1.3x",
        "armed, `import torchvision`": "1.03x, +5 MB",
        "armed, `import torch` and 12 findings, printed": "1.05x",
        "`current_device()` after the window closes": "1.02x",
        "a million touches from one line, against a thousand": "constant",
    }
    columns = [column(project, *pythons, gpus) for gpus in ({}, simulator_variables("9.0,9.0"))]
    yield "Work", "Limit", "No GPU", "Simulated GPUs"
    yield from zip(limits, limits.values(), *columns, strict=True)
