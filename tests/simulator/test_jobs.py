"""Unmodified jobs run to their ends on simulated GPUs, with the numbers that the CPU gives."""

import re

import pytest

from jobs import JOBS, TORCHRUN, outcome
from support import LOOPBACK_ONLY, ROOT, SIMULATED, TESTS

pytestmark = pytest.mark.cuda_build
HAZARDS = ("early-init", "early-device-count")
BOTH = pytest.mark.parametrize("environment", ["torch23", "torch214"])


@pytest.fixture(autouse=True)
def _only_loopback(project):
    if (trial := project.call(*LOOPBACK_ONLY, "true")).status:
        pytest.skip(f"no network namespace can keep these jobs to loopback: {trial.err}")


def rehearse(project, *arguments):
    result = project.run(*SIMULATED, command=[*LOOPBACK_ONLY, project.interpreter, *arguments])
    assert "ended with status" not in result.notes
    assert "not supported by cuda-init-guard" not in result.err
    assert result.report["complete"], result.notes
    return result


@pytest.mark.parametrize(
    ("job", "environment"),
    [*((job, "torch214") for job in JOBS), ("one_gpu", "torch23"), ("ddp", "torch23")],
)
def test_a_job_gives_the_number_that_it_gives_on_the_cpu(project, job, environment):
    command = *LOOPBACK_ONLY, project.use(environment).interpreter, *JOBS[job]
    device, number = outcome(project.call(*command, env={"CUDA_VISIBLE_DEVICES": ""}).out)
    assert device == "cpu"
    result = rehearse(project, *JOBS[job])
    assert outcome(result.out) == ("cuda", pytest.approx(number, abs=1e-4))
    assert [finding["rule"] for finding in result.findings if finding["rule"] not in HAZARDS] == []


@BOTH
def test_what_ordinary_jobs_use(project, environment):
    program = TESTS / "programs/same_as_cpu.py"
    pieces = re.findall(r"@work\ndef (\w+)", program.read_text())
    assert len(pieces) > 10
    assert re.findall(r"same: (\w+)", rehearse(project.use(environment), program).out) == pieces


@BOTH
def test_collectives_and_sharding_leave_each_rank_on_its_own_gpu(project, environment):
    result = rehearse(project.use(environment), TESTS / "programs/two_ranks.py")
    assert sorted(result.out.splitlines()) == ["nccl rank 0 holds [0]", "nccl rank 1 holds [1]"]


def test_the_example_trains_before_its_bug_shows(project):
    program = ROOT / "examples/resume_on_two_ranks/train.py"
    result = rehearse(project.use("torch214"), *TORCHRUN, program)
    first, last = map(float, re.findall(r"loss (\S+)", result.out))
    assert last < first / 10
    assert "rank 1 has 2 MiB on GPU 0" in result.out
    assert result.sites() == [f"stray-context {program}:29"]
