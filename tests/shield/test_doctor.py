"""`doctor`."""

import json
import site
from pathlib import Path

import pytest

from support import simulator_variables, with_one_gpu_nvml

pytestmark = pytest.mark.torch


def examine(project, **variables):
    result = project.guard("doctor", "--format", "json", env=variables)
    checks = {check["name"]: check for check in json.loads(result.out)["checks"]}
    problems = {name: c["detail"] for name, c in checks.items() if c["status"] == "problem"}
    assert result.status == bool(problems)
    assert all(checks[name]["fix"] for name in problems)
    return checks, problems


@pytest.mark.no_gpu
def test_a_machine_with_no_gpu_is_a_fact_not_a_failure(project):
    result = project.guard("doctor")
    assert result.status == 0
    assert "caught a deliberate early touch" in result.out
    assert "has no GPU" in result.out


def test_it_starts_no_cuda_in_its_own_process(project):
    code = """
import ctypes, sys
from cuda_init_guard._cli import main
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.byref(ctypes.c_int())
print(main(["doctor"]), "torch" in sys.modules, driver.cuDeviceGetCount(count))
"""
    result = project.python("-c", code, env=simulator_variables("9.0,9.0"))
    assert "Both count 2 visible simulated GPUs" in result.out
    assert result.out.endswith("0 False 3\n")


@pytest.mark.parametrize(("listed", "words"), [("", "is empty"), ("0,5", "invalid entry '5'")])
def test_a_bad_device_list(project, listed, words):
    _, problems = examine(project, CUDA_VISIBLE_DEVICES=listed, **simulator_variables("9.0,9.0"))
    assert list(problems) == ["device list"]
    assert words in problems["device list"]


def test_a_container_with_a_driver_and_no_nvml(project):
    variables = simulator_variables("9.0")
    (project.folder / "libcuda.so.1").symlink_to(variables["LD_PRELOAD"].split(":")[0])
    project.write("libnvidia-ml.so.1", "not a library")
    variables |= {"LD_PRELOAD": "", "LD_LIBRARY_PATH": str(project.folder)}
    assert "Failed to infer device type" in examine(project, **variables)[1]["driver and NVML"]


def test_a_driver_and_an_nvml_that_count_differently(project):
    _, problems = examine(project, **with_one_gpu_nvml(project, "9.0,9.0", mig=False))
    assert problems == {"driver and NVML": "NVML counts 1 visible GPUs and the driver 2."}


def test_under_mig_it_explains_why_they_count_differently(project):
    checks, problems = examine(project, **with_one_gpu_nvml(project, "9.0,9.0", mig=True))
    assert problems == {}
    assert (
        "the driver counts 2, and NVML 1. NVML counts whole" in checks["driver and NVML"]["detail"]
    )
    assert "MIG- UUID" in checks["driver and NVML"]["fix"]


@pytest.mark.no_gpu
@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_it_needs_no_call_that_another_system_lacks(project, platform):
    code = f"""
import os, sys
from cuda_init_guard._cli import doctor, main
sys.platform = {platform!r}
for name in "fork killpg setsid getuid geteuid uname".split() * (sys.platform == "win32"):
    delattr(os, name)
sys.exit(main(["doctor"]))
"""
    result = project.python("-c", code)
    assert (result.status, result.err) == (0, "")
    assert "caught a deliberate early touch" in result.out


@pytest.mark.cuda_build
def test_an_eager_start_file(project):
    [borrowed] = project.use("python315").interpreter.parents[1].glob("lib/*/site-packages")
    assert project.python("-m", "venv", "--without-pip", "venv").status == 0
    [packages] = project.folder.glob("venv/lib/*/site-packages")
    project.write(packages / "borrowed.pth", str(borrowed))
    project.write(packages / "eager.start", "torch:get_default_dtype")
    project.interpreter = Path(project.folder, "venv/bin/python")
    assert "eager.start imports torch" in examine(project)[1]["other start-up hooks"]


def test_a_missing_hook_an_eager_hook_and_an_old_pynvml(project):
    assert project.python("-m", "venv", "--without-pip", "venv").status == 0
    [packages] = project.folder.glob("venv/lib/*/site-packages")
    # A folder that is only added to the path has none of its .pth files run.
    project.write(packages / "a_borrowed.pth", site.getsitepackages()[0])
    project.write(packages / "eager.pth", "import torch")
    project.write(packages / "pynvml-11.5.0.dist-info/METADATA", "Name: pynvml\nVersion: 11.5.0")
    project.interpreter = Path(project.folder, "venv/bin/python")
    _, problems = examine(project)
    assert "CUDA_INIT_GUARD has no effect" in problems["start-up hook"]
    assert "eager.pth imports torch" in problems["other start-up hooks"]
    assert "pynvml 11.5.0 shadows" in problems["pynvml"]


@pytest.mark.cuda_build
def test_it_says_which_torch_caches_the_count(project):
    checks, problems = examine(project.use("torch23"), **simulator_variables("9.0"))
    assert problems == {}
    assert "It caches the first device_count()" in checks["torch"]["detail"]
