"""Starts of the driver that no wrapper sees. Nothing here imports torch."""

import sysconfig

import pytest

from support import CU_INIT, SIMULATED, simulator_variables


def test_the_module_whose_own_code_ran_it_is_blamed(project):
    project.modules(
        before="",
        after="",
        backend=f"import before\n{CU_INIT}\nimport after",
        importer="import backend",
        main="import importer, sys; assert 'torch' not in sys.modules",
    )
    result = project.run(*SIMULATED)
    assert (result.status, result.sites()) == (1, ["early-init backend.py:0"])
    assert project.check("importer", *SIMULATED).sites() == ["early-init backend.py:2"]


def test_an_importer_that_starts_it_between_two_imports_is_blamed(project):
    project.modules(before="", after="", library=f"import before\n{CU_INIT}\nimport after")
    assert project.check("library", *SIMULATED).sites() == ["early-init library.py:2"]


def test_check_names_the_line_inside_a_function(project):
    project.modules(library=f"def probe():\n    x = 1\n    {CU_INIT}\n    return x\nprobe()")
    assert project.check("library", *SIMULATED).sites() == ["early-init library.py:3"]


def test_a_start_before_a_failed_import_is_kept(project):
    project.modules(
        optional=f"{CU_INIT}\nraise ImportError",
        library="try: import optional\nexcept ImportError: pass",
    )
    assert project.check("library", *SIMULATED).sites() == ["early-init optional.py:1"]


def test_a_c_extension_is_blamed(project):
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
    result = project.check("library", *SIMULATED)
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
    assert project.check("harmless", *SIMULATED).status == 0
    assert project.check("control", *SIMULATED).sites() == ["early-init control.py:2"]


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
    assert project.run(*SIMULATED, "--until", until).status == status


def test_a_start_under_an_empty_list_counts(project):
    project.modules(library=CU_INIT)
    result = project.check("library", *SIMULATED, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.sites() == ["early-init library.py:1"]
