"""What the guard costs a program, against the same program unguarded."""

import shutil
from functools import partial

from benchmarks.timing import ARMED, WITHOUT_AND_WITH_GPUS, extra_memory, in_turn, measure, ratio
from support import python_of

ROUNDS = 12
HOT_CALL = """
import contextlib, timeit, torch
def call():
    with contextlib.suppress(RuntimeError):  # With no GPU it raises.
        torch.cuda.current_device()
call()
timer = timeit.Timer(torch.cuda.current_device if torch.cuda.is_initialized() else call)
print(min(timer.repeat(500, 200)))
"""


def column(project, gpus):
    def run(python, code, **variables):
        return partial(measure, project, python, "-c", code, env=gpus | variables)

    def armed(python, code, rounds):
        return in_turn(run(python, code), run(python, code, **ARMED), rounds)

    torch = python_of("torch214")
    pairs = armed(torch, "import torchvision", 3 * ROUNDS)  # Its limit is the closest.
    yield f"{ratio(pairs)}, {extra_memory(pairs)}"
    pairs = armed(torch, "import probes", ROUNDS)
    assert "to change" in pairs[0][1].output
    yield ratio(pairs)
    yield ratio(armed(torch, HOT_CALL, ROUNDS // 2), lambda s: float(s.output.split()[-1]))

    samples, sizes = [], []
    for touches in (1_000, 100_000):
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
    limits = {
        "armed, `import torchvision`": "1.03x, +5 MB",
        "armed, `import torch` and 12 findings, printed": "1.05x",
        "`current_device()` once the engine has started": "1.02x",
        "100,000 touches from one line, against a thousand": "constant",
    }
    columns = [column(project, gpus) for gpus in WITHOUT_AND_WITH_GPUS]
    yield "Work", "Limit", "No GPU", "Simulated GPUs"
    yield from zip(limits, limits.values(), *columns, strict=True)
