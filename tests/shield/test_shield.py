"""What the shield prevents, what it says, and what it leaves of itself."""

import sys

import pytest

from support import CU_INIT, SIMULATED, simulator_variables

pytestmark = pytest.mark.torch
SHIELD = {"CUDA_INIT_GUARD": "shield"}
BOTH_BUILDS = pytest.mark.parametrize("environment", ["torch23", "torch214"])
QUESTIONS = """
import torch
from torch.cuda import device_count, get_device_properties, is_available
FAST = is_available() and torch.cuda.get_device_capability() >= (9, 0)
COUNT = device_count()
"""
# The fastest GPU comes first, so GPU 1 is the 8.0.
NARROW = """
import os, torch
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
torch.cuda.init()
print(torch.cuda.device_count(), torch.cuda.get_device_capability())
"""
HELPERS = """
import sys
helpers = []
sys.addaudithook(lambda event, args: event == "os.posix_spawn" and helpers.append(args))
"""


def start(project, **variables):
    return project.python("main.py", env=simulator_variables("8.0,9.0") | variables)


def words(text):
    return " ".join(text.split())


@pytest.mark.cuda_build
@BOTH_BUILDS
def test_the_list_can_still_be_narrowed_and_bound_names_follow(project, environment):
    project.use(environment).modules(
        kernels=QUESTIONS,
        main=f"import kernels\nprint(kernels.FAST, kernels.COUNT)\n{NARROW}"
        "print(kernels.device_count(), type(kernels.get_device_properties(0)).__name__)",
    )
    shielded = start(project, **SHIELD)
    assert shielded.out == "True 2\n1 (8, 0)\n1 _CudaDeviceProperties\n"
    assert (shielded.status, shielded.err) == (0, "")
    assert start(project).out.startswith("True 2\n2 (9, 0)\n")


def test_shielded_touches_stay_in_the_report_as_accepted(project):
    project.modules(kernels=QUESTIONS, main=f"import kernels\nassert kernels.FAST\n{NARROW}")
    result = project.run(*SIMULATED, "--shield")
    assert result.status == 0
    assert set(result.sites()) == {"early-init kernels.py:3", "early-device-count kernels.py:4"}
    assert {(f["accepted_by"], f["reason"]) for f in result.findings} == {("shield", "shielded")}
    assert project.run(*SIMULATED).status == 1


def test_it_does_not_raise_in_raise_mode(project):
    project.modules(kernels=QUESTIONS, main="import kernels")
    assert start(project, CUDA_INIT_GUARD="raise", CUDA_INIT_GUARD_SHIELD="1").status == 0
    assert "EarlyCudaInitError" in start(project, CUDA_INIT_GUARD="raise").err


@pytest.mark.cuda_build
@pytest.mark.parametrize(
    "touch", ["torch.empty(1, device='cuda')", "torch.cuda.set_device(1)", CU_INIT]
)
def test_what_is_no_question_goes_through_and_is_printed(project, touch):
    project.use("torch23").modules(
        kernels=f"import torch\n{touch}",
        main="import ctypes, kernels\n"
        "print(ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(ctypes.byref(ctypes.c_int())))",
    )
    result = start(project, **SHIELD)
    assert (result.status, result.out) == (0, "0\n")
    assert "kernels.py" in result.err
    assert "Shield: it was on, and could not answer" in words(result.err)


def test_after_a_helper_has_died_the_real_call_is_made_and_that_is_said(project):
    project.write("python-dies", "#!/bin/sh\nexit 1\n").chmod(0o755)
    project.modules(
        kernels=QUESTIONS,
        main="import sys; sys.executable = './python-dies'\nimport kernels; print(kernels.FAST)",
    )
    result = start(project, **SHIELD)
    assert (result.status, result.out) == (0, "True\n")
    assert "kernels.py:3" in result.err
    assert "the helper process died" in words(result.err)


def test_a_rocm_build_is_left_unanswered(project):
    project.modules(
        kernels=QUESTIONS, main="import torch\ntorch.version.hip = '6.4'\nimport kernels"
    )
    assert "the shield knows no AMD GPU" in words(start(project, **SHIELD).err)


def test_the_driver_is_asked_only_when_a_question_needs_it(project):
    project.modules(
        counts="import torch\ntorch.cuda.device_count()",
        kernels=QUESTIONS,
        more=QUESTIONS,
        main=f"{HELPERS}import counts\nprint(len(helpers))\n"
        "import kernels, more\nprint(len(helpers))",
    )
    assert start(project, **SHIELD).out == "0\n1\n"


def test_imports_in_several_threads(project):
    project.modules(
        **{f"kernels{number}": QUESTIONS for number in range(6)},
        engine="""
        import importlib, torch
        from concurrent.futures import ThreadPoolExecutor
        names = [f"kernels{number}" for number in range(6)] * 2
        with ThreadPoolExecutor(12) as pool:
            print({module.FAST for module in pool.map(importlib.import_module, names)})
        """,
        main=f"{HELPERS}import engine\nprint(len(helpers))\n{NARROW}",
    )
    result = start(project, **SHIELD)
    assert (result.out, result.err) == ("{True}\n1\n1 (8, 0)\n", "")


@pytest.mark.parametrize(("first", "warned"), [("", True), ("-1", True), ("0", False)])
def test_a_library_told_of_no_gpu_is_named_when_the_list_is_filled(project, first, warned):
    project.modules(kernels=QUESTIONS, main=f"import kernels\n{NARROW}")
    result = start(project, CUDA_VISIBLE_DEVICES=first, **SHIELD)
    assert (result.status, result.out) == (0, "1 (8, 0)\n")
    assert words(result.err).count("kernels.py:3 was told that there is no GPU") == warned
    assert ("may have chosen its CPU path" in words(result.err)) == warned
    assert bool(result.err) == warned


@pytest.mark.cuda_build
@BOTH_BUILDS
def test_torch_keeps_no_answer_for_a_list_that_has_changed(project, environment):
    project.use(environment).modules(
        kernels="""
        from torch._dynamo.device_interface import CudaInterface
        from torch.utils._triton import has_triton
        def state():
            return has_triton(), CudaInterface.Worker.get_device_properties(0).major
        print(state())
        """,
        main=f"import kernels\n{NARROW}print(kernels.state())",
    )
    variables = simulator_variables("6.0,9.0") | SHIELD  # Triton needs 7.0.
    assert project.python("main.py", env=variables).out == "(True, 9)\n1 (6, 0)\n(False, 6)\n"


BLOCK = """
import cuda_init_guard, torch
names = lambda: {name: id(value) for name, value in vars(torch.cuda).items() if callable(value)}
before = names()
with cuda_init_guard.shield():
    import kernels
    print(kernels.FAST, torch.cuda.get_device_name(1)[-2:], torch.cuda.is_initialized())
print(names().items() >= before.items())
"""


@pytest.mark.cuda_build
@BOTH_BUILDS
def test_a_block_with_the_guard_off(project, environment):
    project.use(environment).modules(
        kernels=QUESTIONS, main=f"{BLOCK}{NARROW}print(kernels.device_count())"
    )
    result = start(project)
    assert (result.out, result.err) == ("True 80 False\nTrue\n1 (8, 0)\n1\n", "")


@pytest.mark.cuda_build
def test_a_block_around_the_import_of_torch_warns_of_an_empty_list(project):
    project.use("torch23").modules(
        kernels=QUESTIONS,
        main="import os\nfrom cuda_init_guard import shield\nputenv = os.putenv\n"
        f"with shield():\n    import kernels\n{NARROW}assert os.putenv is putenv",
    )
    result = start(project, CUDA_VISIBLE_DEVICES="")
    assert (result.status, result.out) == (0, "1 (8, 0)\n")
    assert "kernels.py:3 was told that there is no GPU" in words(result.err)


def test_a_block_covers_late_questions_and_nothing_after_it(project):
    project.modules(
        main="""
        import cuda_init_guard, torch
        cuda_init_guard.ready()
        with cuda_init_guard.shield():
            print(torch.cuda.current_device(), torch.cuda.is_initialized())
        print(torch.cuda.current_device(), torch.cuda.is_initialized())
        """
    )
    assert start(project, CUDA_INIT_GUARD="warn").out == "0 False\n0 True\n"


@pytest.mark.cuda_build
def test_once_cuda_has_started_the_answers_are_the_frozen_ones(project):
    project.use("torch23").modules(
        main=f"""
        import cuda_init_guard, os, torch
        {CU_INIT}
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        with cuda_init_guard.shield():
            print(torch.cuda.get_device_capability(0))
        """
    )
    assert start(project).out == "(9, 0)\n"


@pytest.mark.cuda_build
def test_a_librarys_patch_of_torch_still_has_its_say(project):
    project.use("torch214").modules(
        main="""
        import cuda_init_guard, functools, torch
        torch.cuda.is_available = functools.wraps(torch.cuda.is_available)(lambda: False)
        with cuda_init_guard.shield():
            print(torch.cuda.is_available(), torch.cuda.is_bf16_supported())
        """
    )
    assert start(project).out == "False False\n"


@pytest.mark.cuda_build
def test_compiled_code_can_ask(project):
    project.use("torch214").modules(
        kernels="""
        import torch
        @torch.compile(backend="eager", fullgraph=True)
        def scale(x):
            return x * torch.cuda.get_device_properties(0).major * torch.cuda.is_available()
        """,
        main=f"import kernels\n{NARROW}print(kernels.scale(torch.ones(())).item())",
    )
    assert start(project, **SHIELD).out == "1 (8, 0)\n8.0\n"


@pytest.mark.parametrize(("mode", "loaded"), [("warn", False), ("shield", True)])
def test_it_is_not_loaded_unless_it_is_asked_for(project, mode, loaded):
    code = "import sys, kernels; print('cuda_init_guard._shield' in sys.modules)"
    project.modules(kernels=QUESTIONS)
    result = project.call(sys.executable, "-c", code, env={"CUDA_INIT_GUARD": mode})
    assert result.out == f"{loaded}\n"
