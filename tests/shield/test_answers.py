"""Each shielded answer is torch's own, and afterwards a forked child can still choose its GPU.

On a machine with a GPU this needs only torch, wrapt and pytest: `pytest -m real_gpu` this file.
"""

import json

import pytest

from cuda_init_guard._process.shielding import CALLS
from support import ROOT, TESTS, simulator_variables

PROGRAM = TESTS / "programs/shield_answers.py"


def compare(project, lists, **variables):
    variables["PYTHONPATH"] = str(ROOT / "src")
    own, shielded = (
        project.python(PROGRAM, how, *lists, env=variables) for how in ("own", "shielded")
    )
    answers = json.loads(own.out)
    assert json.loads(shielded.out) == answers
    assert "could not answer" not in shielded.err
    return answers


def assert_found_gpus(answers):
    assert answers["unset: cuda.is_available()"] == ["True"]
    assert answers["unset: cuda.get_device_properties(99)"] == ["AssertionError: Invalid device id"]
    assert answers[": cuda.current_device()"] == ["RuntimeError: No CUDA GPUs are available"]
    assert answers["afterwards"] == 1


@pytest.mark.real_gpu
def test_on_a_real_gpu(project):
    assert_found_gpus(compare(project, ["unset", "0", "", "-1", "1,0"]))


@pytest.mark.cuda_build
@pytest.mark.parametrize("environment", ["torch23", "torch214"])
def test_on_mixed_simulated_gpus(project, environment):
    lists = ["unset", "2,1", ""]
    answers = compare(project.use(environment), lists, **simulator_variables("8.0,9.0,7.5"))
    assert_found_gpus(answers)
    assert "sm_75" in answers["2,1: cuda.get_device_name()"][0]


@pytest.mark.no_gpu
@pytest.mark.cuda_build
@pytest.mark.parametrize("environment", ["torch23", "torch214"])
def test_with_no_driver(project, environment):
    answers = compare(project.use(environment), ["unset"])
    assert "Found no NVIDIA driver" in answers["unset: cuda.current_device()"][0]


@pytest.mark.torch
@pytest.mark.cpu_build
def test_on_a_cpu_only_build(project):
    assert (
        "not compiled with CUDA" in compare(project, ["unset"])["unset: cuda.current_device()"][0]
    )


def test_every_question_is_tried():
    source = PROGRAM.read_text()
    assert [call.path for call in CALLS if call.path.removeprefix("torch.") not in source] == []
