"""What the guard costs a training step once the engine has started, and what `precise` costs."""

import json
from contextlib import redirect_stdout
from functools import partial

from benchmarks.timing import ARMED, WITHOUT_AND_WITH_GPUS, in_turn, measure, ratio
from support import python_of, unannounced_driver

# One process arms and disarms in turn, since two processes differ by more than the limit.
STEPS = """
import json, sys, timeit, cuda_init_guard as guard
guard.install(precise=sys.argv[1] == "precise")
import torch
device = sys.argv[2]
model, rows = torch.nn.Linear(64, 64).to(device), torch.ones(32, 64).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
def step():
    optimizer.zero_grad()
    model(rows).sum().backward()
    optimizer.step()
def timed(armed):
    guard.uninstall()
    if armed:
        guard.install(precise=sys.argv[1] == "precise"), guard.ready()
    step()
    return min(timeit.repeat(step, number=5, repeat=20))
turns = [(0, 1), (1, 0)] * 50
rounds = [{armed: timed(armed) for armed in turn} for turn in turns]
print(json.dumps([[times[0], times[1]] for times in rounds]))
"""


def rows(project):
    python = python_of("torch214")
    no_gpu, simulated = WITHOUT_AND_WITH_GPUS
    with redirect_stdout(None):
        real = unannounced_driver(project)
    project.modules(steps=STEPS)

    def step(how, device, variables):
        output = measure(project, python, "steps.py", how, device, env=variables).output
        [pairs] = [line for line in output.splitlines() if line.startswith("[[")]
        return ratio(json.loads(pairs), float)

    yield "Work", "Limit", "Result"
    yield "a small training step on the CPU", "1.01x", step("plain", "cpu", no_gpu)
    yield "the same on a simulated GPU", "1.01x", step("plain", "cuda", simulated)
    yield "`precise`: that step on the CPU", "", step("precise", "cpu", real)
    importing = partial(measure, project, python, "-c", "import transformers.modeling_utils")
    precise = real | ARMED | {"CUDA_INIT_GUARD_PRECISE": "1"}
    pairs = in_turn(partial(importing, env=real), partial(importing, env=precise), 3)
    yield "`precise`: `import transformers.modeling_utils`", "", ratio(pairs)
