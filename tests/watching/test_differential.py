"""What the guard predicts for a call is what a fork and a narrowed device list then meet.

On a machine with a GPU this needs only torch, wrapt and pytest: `pytest -m real_gpu` this file.
"""

import json
import sys
from pathlib import Path

import pytest

from cuda_init_guard._runtimes.torch_calls import CALLS, calls_for
from support import ROOT, TESTS, simulator_variables

PROGRAM = TESTS / "programs/differential.py"


def effects(project, how, which, **variables):
    result = project.python(PROGRAM, how, which, env={"PYTHONPATH": str(ROOT / "src"), **variables})
    return json.loads(result.out.splitlines()[-1])


def assert_table_holds(project, **variables):
    observed = effects(project, "observed", "all", **variables)
    assert observed["torch.cuda.is_available()"] == ["poisons-fork", "starts-driver"]
    assert observed["torch.manual_seed(0)"] == []
    assert None not in observed.values()
    assert effects(project, "predicted", "all", **variables) == observed
    return observed


@pytest.mark.real_gpu
def test_on_a_real_gpu(project):
    assert_table_holds(project)


@pytest.mark.cuda_build
@pytest.mark.parametrize("environment", ["torch23", "torch214", "python315"])
def test_on_simulated_gpus_and_with_none(project, environment):
    observed = assert_table_holds(project.use(environment), **simulator_variables("9.0,9.0"))
    # With no driver to probe, the table stands alone. A CPU-only torch must agree with it too.
    laptops = [project.interpreter, *[Path(sys.executable)] * (environment == "torch214")]
    for project.interpreter in laptops:
        predicted = effects(project, "predicted", "python")
        assert predicted == {call: observed[call] for call in predicted}


def test_every_row_of_the_table_is_tried():
    source = PROGRAM.read_text()
    assert [c.path for c in CALLS if not c.name.startswith("_") and c.path not in source] == []


@pytest.mark.parametrize("minor", range(1, 20))
def test_no_release_has_two_rows_for_one_call(minor):
    paths = [call.path for call in calls_for((2, minor))]
    assert len(paths) == len(set(paths))
    assert {call.path for call in CALLS if call.required} <= set(paths)
