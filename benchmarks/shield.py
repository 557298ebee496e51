"""What the shield costs, against the same program unguarded, on simulated GPUs."""

from functools import partial

from benchmarks.timing import in_turn, measure, ratio
from support import python_of, simulator_variables

ROUNDS = 12
COUNTED = """
import sys
helpers = []
sys.addaudithook(lambda event, args: event == "os.posix_spawn" and helpers.append(args))
import {}
print(len(helpers))
"""
QUESTIONS = """
import timeit, torch
first = timeit.timeit(torch.cuda.is_available, number=1)
later = min(timeit.repeat(torch.cuda.get_device_capability, number=100, repeat=20)) / 100
assert not torch.cuda.is_initialized()
print(f"{first * 1000:.0f} ms, then {later * 1000:.2f} ms each")
"""


def rows(project):
    project.modules(questions=QUESTIONS)
    gpus = simulator_variables("9.0,9.0")
    shield = gpus | {"CUDA_INIT_GUARD": "shield"}
    run = partial(measure, project, python_of("torch214"), "-c")
    yield "Work", "Limit", "Shielded"
    sides = (partial(run, COUNTED.format("torchao"), env=env) for env in (gpus, shield))
    pairs = in_turn(*sides, ROUNDS)
    yield "`import torchao`", "1.10x", ratio(pairs)
    yield "helper processes for it", "1", pairs[0][1].output.split()[-1]
    silent = run(COUNTED.format("torch"), env=shield)
    yield "helper processes for `import torch`", "0", silent.output.split()[-1]
    yield (
        "the first question, and later ones",
        "",
        run("import questions", env=shield).output.strip(),
    )
