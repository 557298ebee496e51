"""What the wrappers see, whom they blame, and that a program cannot tell that they are there."""

import pytest

from support import SIMULATED

ANY_TORCH = [
    pytest.param(None, marks=pytest.mark.torch, id="cpu"),
    pytest.param("torch23", marks=pytest.mark.cuda_build),
    pytest.param("torch214", marks=pytest.mark.cuda_build),
]


@pytest.mark.torch
def test_aliases_absorption_and_the_first_touch(project):
    project.modules(
        library="""
        import os, torch
        from torch.cuda import device_count as count
        for _ in range(3): count()  # culprit: early-device-count
        torch.cuda.random.device_count()  # culprit: early-device-count
        count(), torch.cuda.is_available()  # culprit: early-init
        torch.accelerator.is_available()  # culprit: early-init
        torch.accelerator.device_count()  # culprit: early-device-count
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        torch.cuda.is_available()  # culprit: early-device-count
        torch.manual_seed(0), torch.cuda.is_initialized(), torch.accelerator.current_accelerator()
        """
    )
    result = project.check("library")
    project.assert_marked(result)
    assert [(f["culprit"]["line"], f["count"]) for f in result.findings if f["first"]] == [(3, 3)]
    assert {f["rule"]: f["level"] for f in result.findings} == {
        "early-device-count": "warning",
        "early-init": "error",
    }


@pytest.mark.torch
def test_a_line_has_the_effects_of_all_its_calls(project):
    project.modules(library="import torch; torch.cuda.is_available() and torch.cuda.init()")
    [finding] = project.check("library", *SIMULATED).findings
    assert finding["effects"] == ["poisons-fork", "starts-driver", "initializes-torch"]
    assert finding["count"] == 2


@pytest.mark.torch
def test_the_entry_is_the_users_line_and_the_culprit_has_its_distribution(project):
    project.write("site-packages/fast/__init__.py", "from fast import kernels")
    project.write("site-packages/fast/kernels.py", "import torch\ntorch.cuda.is_available()")
    project.write("site-packages/Fast_Ops-1.2.dist-info/METADATA", "Name: Fast-Ops\nVersion: 1.2")
    project.write("site-packages/Fast_Ops-1.2.dist-info/RECORD", "fast/kernels.py,,\n")
    project.modules(main="import model", model="import json\nimport fast")
    result = project.run(env={"PYTHONPATH": "site-packages"})
    [finding] = result.findings
    culprit = finding["culprit"]
    assert (culprit["distribution"], culprit["version"]) == ("Fast-Ops", "1.2")
    chain = [result.place(site) for site in finding["chain"]]
    assert chain == ["main.py:1", "model.py:2", "fast/kernels.py:2"]
    assert result.place(finding["entry"]) == "model.py:2"
    assert len(finding["stack"]) > len(chain)


TRANSPARENCY = """
import copy, inspect, pickle, threading, warnings
from unittest import mock
import torch

for name in ("device_count", "is_available", "_lazy_init", "set_device"):
    function = getattr(torch.cuda, name)
    print(pickle.loads(pickle.dumps(function)) is function, copy.deepcopy(function) is function)
    print(inspect.signature(function), function.__name__, function.__module__, function.__doc__)
    print(inspect.isfunction(function), inspect.getsource(function))
with mock.patch("torch.cuda.is_available", return_value="mocked"):
    print(torch.cuda.is_available())
with mock.patch.object(torch.cuda, "device_count", autospec=True, return_value=8):
    print(torch.cuda.device_count())
if torch.__version__ < (2, 4):
    torch.cuda.device_count.cache_clear()
    print(torch.cuda.device_count.cache_info())

def choose(x):
    return x + 1 if torch.cuda.is_available() else x - 1

def broken(x):
    x = x * 2
    print("graph break")
    return x + torch.cuda.device_count()

print(torch.compile(choose, fullgraph=True, backend="eager")(torch.ones(1)))
print(torch.compile(broken, backend="eager")(torch.ones(1)))
print(dict(torch._dynamo.utils.counters["stats"]))

answers = []
threads = [
    threading.Thread(target=lambda: answers.extend(torch.cuda.is_available() for _ in range(50)))
    for _ in range(8)
]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print(len(answers), set(answers))
"""


@pytest.mark.parametrize("environment", ANY_TORCH)
def test_the_program_behaves_as_it_does_unguarded(project, environment):
    if environment:
        project.use(environment)
    project.modules(main=TRANSPARENCY)
    unguarded, guarded = project.python("main.py"), project.run("--until", "ready")
    assert unguarded.status == 0
    assert guarded.out == unguarded.out
    assert guarded.report["complete"]
    [threaded] = [f for f in guarded.findings if f["culprit"]["function"] == "<genexpr>"]
    assert threaded["count"] == 400


def test_tracebacks_and_warnings_of_imports_are_unchanged(project):
    project.modules(
        old="import warnings; warnings.warn('old', stacklevel=2)",
        broken="import old\n1 / 0",
        main="import ctypes\nimport broken",
    )
    unguarded = project.python("main.py")
    assert "broken.py:1: UserWarning" in unguarded.err
    assert project.python("-X", "cuda_init_guard", "main.py").err == unguarded.err


@pytest.mark.torch
def test_wrappers_come_off_when_the_window_closes(project):
    project.modules(
        main="""
        import pickle, types, cloudpickle, torch
        def wrapped():
            functions = torch.cuda.is_available, torch.cuda._lazy_init, torch.cuda.random._lazy_init
            return {type(function) is not types.FunctionType for function in functions}
        alias = torch.cuda.is_available
        print(wrapped(), cloudpickle.loads(cloudpickle.dumps(alias)) is alias)
        torch.cuda.device_count()
        print(wrapped())
        torch.cuda.is_available()
        print(wrapped(), pickle.loads(pickle.dumps(alias)) is torch.cuda.is_available)
        """
    )
    assert project.run().out == "{True} True\n{True}\n{False} True\n"


@pytest.mark.torch
def test_a_kill_loses_no_finding(project):
    project.modules(
        main="import library",
        library="""
        import os, torch
        torch.cuda.is_available()  # culprit: early-init
        os.kill(os.getpid(), 9)
        """,
    )
    result = project.run()
    project.assert_marked(result)
    assert result.status == 137


@pytest.mark.torch
def test_many_touches_from_one_line_make_one_record(project):
    project.modules(
        main="import library",
        library="import os, torch\nfor _ in range(int(os.environ['N'])): torch.cuda.is_available()",
    )
    lines = []
    for touches in (2, 5000):
        result = project.run("--journal", f"j{touches}", env={"N": str(touches)})
        assert result.findings[0]["count"] == touches
        [journal] = (project.folder / f"j{touches}").iterdir()
        lines.append(journal.read_text().count("\n"))
    assert lines[0] == lines[1]


@pytest.mark.torch
def test_only_a_forgotten_call_is_an_uncalled_probe(project):
    project.modules(
        main="""
        from unittest import mock
        import torch
        from torch.cuda import is_available

        if torch.cuda.is_available: pass  # culprit: uncalled-probe
        if not torch.cuda.device_count: pass  # culprit: uncalled-probe
        assert torch.cuda.is_initialized  # culprit: uncalled-probe
        both = torch.cuda.is_available and True  # culprit: uncalled-probe
        flag = bool(torch.cuda.is_available)  # culprit: uncalled-probe
        device = "cuda" if is_available else "cpu"  # culprit: uncalled-probe
        USE_CUDA = torch.cuda.is_available
        def train():
            if USE_CUDA: pass  # culprit: uncalled-probe
        train()

        def harmless():
            assert callable(torch.cuda.is_available)
            assert torch.cuda.is_available is not None
            if getattr(torch.cuda, "is_available", None): pass
            found = getattr(torch.cuda, "device_count", None)
            if found: found()
            with mock.patch("torch.cuda.is_available", return_value=True):
                assert torch.cuda.is_available()
            with mock.patch.object(torch.cuda, "device_count", wraps=torch.cuda.device_count):
                torch.cuda.device_count()
            with mock.patch.object(torch.cuda, "is_available", autospec=True): pass
        harmless()
        def default(counter=None):
            return (counter or int)()
        default(torch.cuda.device_count)
        """
    )
    result = project.run()
    project.assert_marked(result)
    assert result.status == 1


@pytest.mark.cpu_build
@pytest.mark.torch
def test_a_cpu_only_torch_runs_the_guarded_branch_under_simulation(project):
    project.modules(
        kernels="""
        import torch
        if torch.cuda.is_available():  # culprit: early-init
            assert torch.cuda.get_device_capability(3) == (8, 6)  # culprit: early-init
            assert "Simulated" in torch.cuda.get_device_name()  # culprit: early-init
            assert torch.cuda.device_count() == 4  # culprit: early-device-count
            assert torch.cuda.is_bf16_supported()  # culprit: early-init
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        """
    )
    result = project.check("kernels", *SIMULATED, "--simulate-capability", "8.6")
    assert set(project.marked()) <= set(result.sites())
    assert result.report["complete"]
    assert result.report["conditions"]["gpus"] == "simulated"
    assert "lower fidelity" in result.notes


@pytest.mark.no_gpu
@pytest.mark.torch
def test_with_no_gpu_the_report_says_what_it_could_not_see(project):
    result = project.check("torch")
    assert (result.status, result.report["conditions"]["gpus"]) == (0, "none")
    assert "--simulate-gpus" in result.notes
