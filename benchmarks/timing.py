"""Measures whole processes."""

import os
import statistics
import subprocess
import tempfile
import time
from typing import NamedTuple

from support import simulator_variables

ARMED = {"CUDA_INIT_GUARD": "warn"}
WITHOUT_AND_WITH_GPUS = {}, simulator_variables("9.0,9.0")


class Sample(NamedTuple):
    seconds: float
    megabytes: float
    output: str
    cpu_seconds: float


def measure(project, *command, env=None, statuses=(0,)):
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        start = time.perf_counter()
        process = project.start(*command, env=env, **streams)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    assert process.returncode in statuses, f"{command} gave {process.returncode}:\n{output}"
    return Sample(seconds, usage.ru_maxrss / 1024, output, usage.ru_utime + usage.ru_stime)


def in_turn(plain, guarded, rounds):
    """Pairs of samples. Each side goes first in half the rounds, after one round to warm up."""
    plain(), guarded()
    return [
        (plain(), guarded()) if turn % 2 else (guarded(), plain())[::-1] for turn in range(rounds)
    ]


def ratio(pairs, value=lambda sample: sample.seconds):
    """The median of the pairs' ratios, with its 95% confidence interval from their ranks."""
    ratios = sorted(value(guarded) / value(plain) for plain, guarded in pairs)
    rank = max(0, int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5))
    return f"{statistics.median(ratios):.3f}x ({ratios[rank]:.3f} to {ratios[-1 - rank]:.3f})"


def extra_memory(pairs):
    return f"{statistics.median(b.megabytes - a.megabytes for a, b in pairs):+.1f} MB"
