"""Each variable in the table of `stale-setting` is read when the table says, and no later."""

import json

import pytest

from cuda_init_guard._rules.stale_setting import READ_ONCE
from support import ENVS, TESTS, simulator_variables

# A value for each of torch's rows -> the effect that programs/read_once.py prints for it.
BACKEND, SPLIT = "backend:cudaMallocAsync", "max_split_size_mb:64"
TRIALS = [
    {("PYTORCH_CUDA_ALLOC_CONF", BACKEND): "backend"},
    {
        ("PYTORCH_ALLOC_CONF", BACKEND): "backend",
        ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1"): "tf32",
        ("TORCH_LINALG_PREFER_CUSOLVER", "1"): "cusolver",
    },
    {("PYTORCH_CUDA_ALLOC_CONF", SPLIT): "max_split_size_mb"},
    {("PYTORCH_ALLOC_CONF", SPLIT): "max_split_size_mb"},
]
MOMENTS = ["start", "imports-torch", "starts-driver", "initializes-torch"]
DRIVERS_ROWS = [row for row in READ_ONCE if row.variable.startswith("CUDA_")]


def row_for(variable, value):
    [row] = [r for r in READ_ONCE if r.variable == variable and r.part(value) != r.part("")]
    return row


def test_every_row_is_tried():
    tried = [row_for(*setting) for trial in TRIALS for setting in trial]
    assert set(tried + DRIVERS_ROWS) == set(READ_ONCE)


@pytest.mark.cuda_build
@pytest.mark.parametrize(("environment", "version"), [("torch23", (2, 3)), ("python315", (2, 15))])
def test_torch_heeds_a_value_just_before_its_moment_and_not_after(project, environment, version):
    def effects(trial, moment):
        settings = map("=".join, trial)
        program, variables = TESTS / "programs/read_once.py", simulator_variables("9.0")
        return json.loads(project.python(program, moment, *settings, env=variables).out)

    project.use(environment)
    for trial in TRIALS:
        [moment] = {row_for(*setting).moment for setting in trial}
        known = [effect for setting, effect in trial.items() if row_for(*setting).since <= version]
        assert effects(trial, MOMENTS[MOMENTS.index(moment) - 1]) == known
        assert effects(trial, moment) == []


STAGES = """
import ctypes, os
driver = ctypes.CDLL("libcuda.so.1")
driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
os.write(2, b"cuInit")
driver.cuInit(0)
"""


@pytest.mark.driver
def test_nvidias_driver_reads_its_variables_when_it_starts(project):
    [driver, *_] = sorted((ENVS / "driver").resolve().rglob("libcuda.so.1"))
    # Run as root outside a namespace, the library creates /dev/nvidiactl.
    if project.call("unshare", "-rn", "true").status:
        pytest.skip("needs a user namespace")
    source = TESTS / "programs/getenv_log.c"
    assert project.call("cc", "-shared", "-fPIC", "-olog.so", source, "-ldl").status == 0
    variables = {"LD_LIBRARY_PATH": str(driver.parent), "LD_PRELOAD": f"{project.folder}/log.so"}
    result = project.call("unshare", "-rn", project.interpreter, "-c", STAGES, env=variables)
    before, during = (set(part.split()) for part in result.err.split("cuInit"))
    variables = {row.variable for row in DRIVERS_ROWS}
    assert (variables & before, variables & during) == (set(), variables)
