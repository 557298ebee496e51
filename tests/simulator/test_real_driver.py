"""The simulator answers as NVIDIA's own libcuda.so.1 does, wherever no GPU is needed."""

import json

import pytest

from support import ENVS, TESTS, python_of, simulator_variables

pytestmark = pytest.mark.driver


def test_it_answers_as_the_real_driver_and_runtime_do(project, loopback_only):
    drivers = sorted((ENVS / "driver").resolve().rglob("libcuda.so.1"))
    assert drivers, "run: make test-driver"
    [runtime] = python_of("torch214").parents[1].glob("lib/*/*/nvidia/*/lib/libcudart.so.13")

    def answers(variables):
        variables = variables | {"CUDA_VISIBLE_DEVICES": ""}
        # In a namespace of its own: as root, the library would create /dev/nvidiactl.
        program = project.interpreter, TESTS / "programs/without_a_gpu.py", runtime
        result = project.call(*loopback_only, *program, env=variables)
        return json.loads(result.out)

    real = answers({"LD_LIBRARY_PATH": str(drivers[0].parent)})
    assert real["cuInit"] == [1, 100, 100]
    # This is why the probe needs a second question, for a start under an empty list.
    assert real["after cuInit"]["cuDeviceGetCount"] == 3
    assert answers(simulator_variables("9.0,9.0")) == real
