"""The stand-in GPUs: how they are built, what they answer, and what they refuse."""

import os
import subprocess

import pytest

from support import CU_INIT, SIMULATED, simulator_variables

DRIVER = """
import ctypes, os
driver = ctypes.CDLL("libcuda.so.1")
def gpus():
    count, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    status = driver.cuDeviceGetCount(ctypes.byref(count))
    return status, [driver.cuDeviceGetUuid(uuid, i) or uuid.raw[15] for i in range(count.value)]
"""


def uuid(gpu):
    return f"GPU-51{gpu:02x}ca4d-0000-4000-8000-0000000000{gpu:02x}"


@pytest.mark.parametrize(
    ("listed", "gpus"),
    [
        (None, [0, 1, 2, 3]),
        ("2,0", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,0", [1]),
        ("1,x,0", [1]),
        (f"{uuid(3)},{uuid(1)[:8]}", [3, 1]),
        ("GPU-51", []),
        ("", []),
        ("-1", []),
        ("1,1", []),
    ],
)
def test_device_lists(project, listed, gpus):
    variables = simulator_variables("9.0,9.0,9.0,9.0")
    variables |= {} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}
    result = project.python("-c", f"{DRIVER}print(driver.cuInit(0), gpus()[1])", env=variables)
    assert result.out == f"{0 if gpus else 100} {gpus}\n"


def test_the_list_freezes_at_cuinit_and_a_forked_child_is_refused(project):
    code = f"""{DRIVER}
print(gpus())
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
driver.cuInit(0)
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
print(driver.cuInit(0), gpus(), flush=True)
os.wait() if os.fork() else print(driver.cuInit(0), gpus())
"""
    result = project.python("-c", code, env=simulator_variables("9.0,9.0"))
    assert result.out == "(3, [])\n0 (0, [1])\n3 (3, [])\n"


def test_concurrent_first_uses_build_it_safely_in_any_folder(project):
    project.modules(backend=CU_INIT)
    cache = project.folder / "a cache"
    command = project.interpreter, "-m", "cuda_init_guard", "check", "backend", *SIMULATED
    options = {"env": {"XDG_CACHE_HOME": str(cache)}, "stdout": subprocess.DEVNULL}
    runs = [project.start(*command, **options) for _ in range(4)]
    assert [run.wait() for run in runs] == [1] * 4
    [built] = (cache / "cuda-init-guard").iterdir()
    assert len(os.listdir(built)) == 4
    assert project.call(*command, env={"XDG_CACHE_HOME": str(cache), "PATH": ""}).status == 1


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"PATH": "/nowhere", "CC": ""}, "needs a C compiler"),
        ({"CC": "false"}, "could not build"),
        ({"CC": "true"}, "could not build"),
        ({"CC": "'cc"}, "cannot read CC"),
    ],
)
def test_without_a_compiler(project, variables, words):
    variables = variables | {"XDG_CACHE_HOME": str(project.folder)}
    result = project.guard("check", "json", *SIMULATED, env=variables)
    assert (result.status, words in result.err) == (2, True)


def build_in(project, cache, **options):
    """Checks a module that starts the driver, so that status 1 means a simulator that works."""
    project.modules(backend=f"{CU_INIT}\nassert ctypes.CDLL('libnvidia-ml.so.1').nvmlInit() == 0")
    variables = {"XDG_CACHE_HOME": str(cache)}
    return project.guard("check", "backend", *SIMULATED, env=variables, **options)


def test_a_library_that_is_damaged_or_open_to_others_is_built_again(project):
    cache = project.folder / "cache"
    assert build_in(project, cache, umask=0).status == 1
    assert [path for path in (cache, *cache.rglob("*")) if path.stat().st_mode & 0o022] == []
    driver, nvml = sorted(cache.rglob("*.so.1"))
    sizes = driver.stat().st_size, nvml.stat().st_size
    driver.write_bytes(driver.read_bytes()[:5000])
    for spoil in (
        lambda: nvml.write_bytes(b""),
        lambda: nvml.write_bytes(nvml.read_bytes() + b"mark"),
        lambda: nvml.chmod(0o777),
    ):
        spoil()
        assert build_in(project, cache).status == 1
        assert (driver.stat().st_size, nvml.stat().st_size) == sizes
        assert nvml.stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("place", ["parent", "parent/cache", "parent/cache/cuda-init-guard"])
@pytest.mark.parametrize(
    ("mode", "owner", "group"), [(0o777, -1, -1), (0o755, 65534, -1), (0o775, -1, 65534)]
)
def test_a_folder_that_another_user_can_change_is_refused(project, place, mode, owner, group):
    if max(owner, group) > 0 and os.geteuid():
        pytest.skip("only root can give a folder away")
    (project.folder / "parent/cache/cuda-init-guard").mkdir(parents=True)
    (project.folder / "link").symlink_to("parent/cache")
    (project.folder / place).chmod(mode)
    os.chown(project.folder / place, owner, group)
    result = build_in(project, project.folder / "link")
    assert result.status == 2
    assert f"{project.folder / place}, which another user can change" in result.err
    assert list(project.folder.rglob("*.so.1")) == []


@pytest.mark.cuda_build
def test_other_libraries_survive_on_it_and_are_seen(project):
    project.use("torch214").modules(
        by_bindings="""
        from cuda.bindings import driver
        driver.cuInit(0)  # culprit: early-init
        assert driver.cuDeviceGetCount()[1] == 4  # culprit: early-init
        assert not driver.cuDevicePrimaryCtxRetain(3)[0]  # culprit: early-init
        """,
        by_nvml="""
        import pynvml
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(pynvml.nvmlDeviceGetCount() - 1)
        assert pynvml.nvmlDeviceGetCudaComputeCapability(gpu) == (9, 0)
        """,
    )
    project.assert_marked(project.check("by_bindings", "by_nvml", "triton", *SIMULATED))
