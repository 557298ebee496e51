"""Libraries with a way of their own into CUDA meet a late list and a bad fork too."""

import pytest

from support import SIMULATED

PROGRAM = """
import contextlib, multiprocessing, os
{prepare}
def use():
    with contextlib.suppress({tolerated}):
        {use}
def work():
    {use}
use()
child = multiprocessing.get_context("fork").Process(target={target})
child.start(), child.join()
{write}
use()
"""
QUICK, SLOW = pytest.mark.cuda_build, pytest.mark.corpus


@pytest.mark.parametrize(
    ("prepare", "use"),
    [
        pytest.param("import numba.cuda", "numba.cuda.to_device(b'x')", marks=QUICK, id="numba"),
        pytest.param(
            "import ctypes, triton.backends.nvidia.driver as d; cuda = d.CudaUtils()",
            "ctypes.CDLL('libcuda.so.1').cuInit(0), cuda.get_device_properties(0)",
            marks=QUICK,
            id="triton",
        ),
    ],
)
def test_a_library_that_runs_on_the_simulator(project, loopback_only, prepare, use):
    project.use("torch214").variables["TRITON_CACHE_DIR"] = str(project.folder / "cache")
    command = *loopback_only, project.interpreter, "main.py"
    fields = {"prepare": prepare, "use": use, "tolerated": ""}
    project.modules(main=PROGRAM.format(target="os.getpid", write="", **fields))
    assert project.run(*SIMULATED, command=command).status == 0
    write = "os.environ['CUDA_VISIBLE_DEVICES'] = '1'"
    project.modules(main=PROGRAM.format(target="work", write=write, **fields))
    result = project.run(*SIMULATED, command=command)
    assert result.sites("entry") == ["fork-after-init main.py:5", "stale-visible-devices main.py:5"]
    assert result.sites("use") == ["fork-after-init main.py:7", "stale-visible-devices main.py:5"]


@pytest.mark.parametrize(
    ("environment", "module", "start"),
    [
        pytest.param("torch214", "cupy", "cupy.cuda.runtime.getDeviceCount()", marks=QUICK),
        pytest.param("jax", "jax", "jax.devices()", marks=SLOW),
    ],
)
def test_a_library_that_only_starts_on_it(project, loopback_only, environment, module, start):
    project.use(environment).modules(
        main=f"""
        import contextlib, ctypes, os, {module}
        with contextlib.suppress(RuntimeError): {start}
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        """
    )
    result = project.run(*SIMULATED, command=[*loopback_only, project.interpreter, "main.py"])
    assert result.sites("entry") == ["stale-visible-devices main.py:2"]


def test_a_program_that_ends_at_a_limit_is_told_so_first(project):
    call = "import ctypes; cuda = ctypes.CDLL('libcuda.so.1'); cuda.cuInit(0)\n"
    call += "status = cuda.cuGraphLaunch(None, None)\n"
    project.modules(main=f"{call}assert not status")
    stopped = project.run(*SIMULATED)
    assert (stopped.report["complete"], "cuGraphLaunch" in stopped.report["notes"][0]) == (
        False,
        True,
    )
    checked = project.check("main", *SIMULATED)
    assert (checked.status, "cuGraphLaunch" in checked.report["limits"][0]) == (2, True)
    project.modules(main=call)
    outlived = project.run(*SIMULATED)
    assert (outlived.status, "cuGraphLaunch" in outlived.notes) == (0, True)
    project.modules(main="1 / 0")
    assert project.run(*SIMULATED).report["limits"] == []


@pytest.mark.parametrize(("call", "stale"), [("cuInit(0)", False), ("cudaFree(None)", True)])
def test_only_the_runtime_keeps_a_start_that_found_no_gpu(project, call, stale):
    use = f"print(ctypes.CDLL('libcuda.so.1').{call})"
    project.modules(
        main=f"import ctypes, os\n{use}\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\n{use}"
    )
    result = project.run(*SIMULATED, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.out.split() == ["100", "100" if stale else "0"]
    assert result.sites() == ["stale-visible-devices main.py:2"] * stale
