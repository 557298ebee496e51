"""What a rehearsal on simulated GPUs costs, against the same job on the CPU with no guard."""

from functools import partial

from benchmarks.timing import in_turn, measure, ratio
from jobs import JOBS, outcome
from support import LOOPBACK_ONLY, python_of

ROUNDS = 3


def rows(project):
    python = python_of("torch214")
    guard = python, "-m", "cuda_init_guard", "run", "--simulate-gpus=2", "--"
    run = partial(measure, project, *LOOPBACK_ONLY)
    yield "Job", "Limit", "Simulated GPUs, guarded"
    for name, arguments in JOBS.items():
        on_cpu = partial(run, python, *arguments, env={"CUDA_VISIBLE_DEVICES": ""})
        pairs = in_turn(on_cpu, partial(run, *guard, python, *arguments, statuses=(0, 1)), ROUNDS)
        assert {(outcome(a.output)[0], outcome(b.output)[0]) for a, b in pairs} == {("cpu", "cuda")}
        yield f"`{name}`", "1.5x", ratio(pairs)
