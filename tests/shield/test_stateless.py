"""cuda_init_guard.stateless."""

import json
import random

import pytest

from cuda_init_guard._system.machine import listed_gpus
from support import TESTS, simulator_variables, with_one_gpu_nvml

ASK = """
import ctypes, os, sys
from cuda_init_guard.stateless import *
def ask():
    print(device_count(), is_available(), device_capability(0), device_name(0), device_name(9))
"""
UNTOUCHED = """
assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
assert not {"torch", "pynvml"} & set(sys.modules)
"""
UUIDS = [f"GPU-51{gpu:02x}ca4d-0000-4000-8000-0000000000{gpu:02x}" for gpu in range(5)]
NOTHING = "0 False None None None"


def answers(project, gpus, *settings):
    steps = "".join(f"os.environ.update({setting!r}); ask()\n" for setting in settings)
    result = project.python("-c", ASK + steps + UNTOUCHED, env=simulator_variables(gpus))
    assert result.status == 0
    return [line.replace("NVIDIA Simulated GPU ", "") for line in result.out.splitlines()]


def test_each_answer_follows_the_current_list(project):
    lists = [{"CUDA_VISIBLE_DEVICES": listed} for listed in ("1", "", "x", "GPU-5101")]
    assert answers(project, "8.0,8.0", {}, *lists) == [
        "2 True (8, 0) sm_80 None",
        "1 True (8, 0) sm_80 None",
        NOTHING,
        NOTHING,
        "1 True (8, 0) sm_80 None",
    ]


def test_mixed_gpus_come_in_cudas_order_not_nvmls(project):
    assert answers(project, "7.5,9.0", {}, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == [
        "2 True (9, 0) sm_90 None",
        "2 True (7, 5) sm_75 None",
    ]


def test_under_mig_the_driver_is_asked_in_a_child(project):
    variables = with_one_gpu_nvml(project, "8.0,8.0,8.0", mig=True)
    result = project.python("-c", f"{ASK}ask(){UNTOUCHED}", env=variables)
    assert (result.status, result.out[:13]) == (0, "3 True (8, 0)")


COUNT_CHILDREN = "sys.addaudithook(lambda event, _: event == 'os.posix_spawn' and print('child'))\n"


@pytest.mark.no_gpu
def test_with_no_driver(project):
    assert project.python("-c", f"{ASK}{COUNT_CHILDREN}ask()").out == f"{NOTHING}\n"


def test_with_a_driver_and_no_nvml(project):
    variables = simulator_variables("8.7")
    (project.folder / "libcuda.so.1").symlink_to(variables["LD_PRELOAD"].split(":")[0])
    project.write("libnvidia-ml.so.1", "not a library")
    variables |= {"LD_PRELOAD": "", "LD_LIBRARY_PATH": str(project.folder)}
    result = project.python("-c", f"{ASK}{COUNT_CHILDREN}ask(){UNTOUCHED}", env=variables)
    assert result.status == 0
    assert "child\n1 True (8, 7)" in result.out


def random_lists(count):
    chance = random.Random(20)
    indices = ["0", "1", "2", "3"] * 3 + ["4", "-1", "", " 1", "+2", "1x", "x", "03"]
    named = [uuid[:length] for uuid in UUIDS for length in (8, 12, 40)] + ["GPU-", "GPU-51"]
    pools = chance.choices([indices, indices, named, indices + named], k=count)
    return [",".join(chance.choices(pool, k=chance.randint(0, 4))) for pool in pools]


DRIVERS_LISTS = """
import ctypes, json, os, sys
driver, count, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
for os.environ["CUDA_VISIBLE_DEVICES"] in json.load(sys.stdin):
    if not os.fork():
        driver.cuInit(0), driver.cuDeviceGetCount(ctypes.byref(count))
        gpus = [driver.cuDeviceGetUuid(uuid, i) or uuid.raw[15] for i in range(count.value)]
        os.write(1, f"{gpus}\\n".encode()), os._exit(0)
    os.wait()
"""


def test_a_device_list_parses_as_the_simulator_parses_it(project):
    lists, variables = random_lists(400), simulator_variables("9.0,9.0,9.0,9.0")
    result = project.python("-c", DRIVERS_LISTS, stdin=json.dumps(lists), env=variables)
    drivers = dict(zip(lists, map(json.loads, result.out.splitlines()), strict=True))
    for listed, gpus in drivers.items():
        # torch empties a list that repeats an entry even behind an invalid one, and so do we.
        entries = [entry.strip(" +").lstrip("0").rstrip("x") for entry in listed.split(",")]
        repeats = len(set(entries)) < len(entries)
        assert listed_gpus(listed, UUIDS[:4]) in [gpus, *[[]] * repeats], listed
    assert {len(gpus) for gpus in drivers.values()} == {0, 1, 2, 3, 4}


@pytest.mark.cuda_build
def test_the_count_is_torchs_own(project):
    lists = random_lists(400)
    result = project.use("torch214").python(
        TESTS / "programs/counts.py",
        stdin=json.dumps(lists),
        env=simulator_variables("9.0,9.0,9.0,9.0"),
    )
    ours, torchs = (dict(zip(lists, counts, strict=True)) for counts in json.loads(result.out))
    assert ours == torchs
    assert set(ours.values()) == {0, 1, 2, 3, 4}


@pytest.mark.real_gpu
def test_on_a_real_gpu(project):
    code = f"""{ASK}
ours = device_count(), device_capability(0), device_name(0)
{UNTOUCHED}
from torch import cuda
assert ours == (cuda.device_count(), cuda.get_device_capability(0), cuda.get_device_name(0))
"""
    assert project.python("-c", code).status == 0
