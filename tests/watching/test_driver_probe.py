"""What can be seen of a real driver from outside. Nothing here imports torch."""

import sysconfig

import pytest

from support import CU_INIT, ENVS, SIMULATED, simulator_variables, unannounced_driver


@pytest.fixture
def project(project):
    project.variables |= unannounced_driver(project)
    return project


def test_the_module_whose_own_code_ran_it_is_blamed(project):
    project.modules(
        before="",
        after="",
        backend=f"import before\n{CU_INIT}\nimport after",
        importer="import backend",
        main="import importer, sys; assert 'torch' not in sys.modules",
    )
    result = project.run()
    assert (result.status, result.sites()) == (1, ["early-init backend.py:0"])
    assert project.check("importer").sites() == ["early-init backend.py:2"]


def test_an_importer_that_starts_it_between_two_imports_is_blamed(project):
    project.modules(before="", after="", library=f"import before\n{CU_INIT}\nimport after")
    assert project.check("library").sites() == ["early-init library.py:2"]


def test_check_names_the_line_inside_a_function(project):
    project.modules(library=f"def probe():\n    x = 1\n    {CU_INIT}\n    return x\nprobe()")
    assert project.check("library").sites() == ["early-init library.py:3"]


def test_a_start_before_a_failed_import_is_kept(project):
    project.modules(
        optional=f"{CU_INIT}\nraise ImportError",
        library="try: import optional\nexcept ImportError: pass",
    )
    assert project.check("library").sites() == ["early-init optional.py:1"]


@pytest.mark.parametrize("flags", [(), SIMULATED], ids=["asked", "simulated"])
def test_a_c_extension_is_blamed(project, flags):
    project.write(
        "native.c",
        """
        #include <Python.h>
        int cuInit(unsigned);
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native"};
        PyMODINIT_FUNC PyInit_native(void) { cuInit(0); return PyModule_Create(&module); }
        """,
    )
    headers = sysconfig.get_paths()["include"]
    assert (
        project.call("cc", "-shared", "-fPIC", f"-I{headers}", "-onative.so", "native.c").status
        == 0
    )
    project.modules(library="import json\nimport native")
    result = project.check("library", *flags, env={"LD_PRELOAD": ""} if flags else {})
    assert result.sites() == ["early-init native.so:0"]
    assert "library.py:2" in [result.place(site) for site in result.findings[0]["chain"]]


def test_loading_the_driver_and_using_nvml_are_clean(project):
    harmless = """
        import ctypes
        driver = ctypes.CDLL("libcuda.so.1")
        assert driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
        assert ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2() == 0
        """
    project.modules(harmless=harmless, control="from harmless import *\ndriver.cuInit(0)")
    assert project.check("harmless").status == 0
    assert project.check("control").sites() == ["early-init control.py:2"]


def test_the_probe_does_not_load_the_driver(project):
    project.modules(
        library="", main="import ctypes, library; print(open('/proc/self/maps').read())"
    )
    findable = simulator_variables("9.0") | {"LD_PRELOAD": "", "CUDA_INIT_GUARD": "fail"}
    assert "libcuda" not in project.python("main.py", env=findable).out
    project.modules(library=CU_INIT)
    loaded = project.python("main.py", env=findable)
    assert (loaded.status, "libcuda" in loaded.out) == (1, True)


@pytest.mark.parametrize(("until", "status"), [("imports", 0), ("ready", 1)])
def test_a_start_in_the_script_is_not_an_import(project, until, status):
    project.modules(library="", main=f"{CU_INIT}\nimport library")
    assert project.run("--until", until).status == status


def test_a_start_under_an_empty_list_counts(project):
    project.modules(library=CU_INIT)
    variables = {"CUDA_VISIBLE_DEVICES": "", "LD_PRELOAD": ""}
    result = project.check("library", *SIMULATED, env=variables)
    assert result.sites() == ["early-init library.py:1"]


@pytest.mark.driver
def test_nvidias_own_driver_shows_a_start_that_found_no_gpu(project, loopback_only):
    [library] = (ENVS / "driver").glob("**/libcuda.so.1")
    project.variables |= {"LD_PRELOAD": "", "LD_LIBRARY_PATH": str(library.parent)}
    project.variables["CUDA_VISIBLE_DEVICES"] = ""
    project.modules(
        loads="import ctypes; driver = ctypes.CDLL('libcuda.so.1')",
        starts="from loads import driver\nassert driver.cuInit(0) == 100",
    )
    # In a namespace of its own: as root, the library would create /dev/nvidiactl.
    guard = *loopback_only, project.interpreter, "-m", "cuda_init_guard", "check"
    assert project.call(*guard, "loads").status == 0
    result = project.call(*guard, "starts")
    assert (result.status, "starts.py:2" in result.out) == (1, True)


CONTEXTS = """
import ctypes, os
driver = ctypes.CDLL("libcuda.so.1")
def use(gpu, context=ctypes.byref(ctypes.c_void_p())):
    assert not driver.cuInit(0) and not driver.cuDevicePrimaryCtxRetain(context, gpu)
"""


@pytest.mark.parametrize(
    ("flags", "culprit", "use"),
    [((), "main.py:0", "main.py:0"), (["--precise"], "gpus.py:4", "gpus.py:4")],
)
def test_a_context_that_appears_after_a_write(project, flags, culprit, use):
    write = "os.environ['CUDA_VISIBLE_DEVICES'] = '1'"
    project.modules(gpus=CONTEXTS, main=f"from gpus import *\nuse(0)\n{write}")
    assert project.run(*flags).status == 0
    project.modules(main=f"from gpus import *\nuse(0)\n{write}\nuse(1)")
    result = project.run(*flags)
    assert result.sites() == [f"stale-visible-devices {culprit}"]
    assert result.sites("use") == [f"stale-visible-devices {use}"]


def test_precise_names_the_line_of_a_start_and_of_a_stray_context(project):
    project.modules(
        gpus=CONTEXTS,
        backend=f"x = 1\n{CU_INIT}  # culprit: early-init",
        main="""
        import backend
        from gpus import *
        use(1)
        driver.cuDevicePrimaryCtxRetain(*use.__defaults__, 0)  # culprit: stray-context
        print("done")
        """,
    )
    project.variables["LOCAL_RANK"] = "1"
    project.assert_marked(project.run("--precise"))
    vague = project.guard("run", "--", project.interpreter, "main.py")
    assert "stray-context" in vague.out
    assert "--precise" in vague.out


@pytest.mark.parametrize(
    ("error", "found"), [("CUDA error: initialization error", 1), ("other", 0)]
)
def test_a_cuda_error_in_a_poisoned_child(project, error, found):
    project.modules(
        main=f"""
        import multiprocessing
        {CU_INIT}
        def work():
            raise RuntimeError({error!r})
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(work).wait()
        """
    )
    assert project.run().sites("use") == ["fork-after-init main.py:4"] * found
