"""A late device list and a bad fork, on CUDA builds of torch."""

import pytest

from support import CU_INIT, SIMULATED

pytestmark = pytest.mark.cuda_build
BUILDS = pytest.mark.parametrize("environment", ["torch23", "torch214"])


def run(project, source, environment="torch214", **options):
    project.use(environment).modules(main=source)
    result = project.run(*SIMULATED, **options)
    project.assert_marked(result)
    return result


def test_the_device_order_and_both_values(project):
    result = run(
        project,
        """
        import os, torch
        torch.cuda.init()  # culprit: stale-visible-devices
        os.putenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # trigger: stale-visible-devices
        torch.cuda.set_device(1)
        """,
    )
    change = {"variable": "CUDA_DEVICE_ORDER", "old": None, "new": "PCI_BUS_ID"}
    assert result.findings[0]["changes"] == [change]


@pytest.mark.parametrize(("hip", "marks"), [("6.2", "stale-visible-devices"), (None, "")])
def test_rocm_variables_count_on_rocm_builds_only(project, hip, marks):
    """No ROCm build is installed: this one is only labelled as one."""
    project.use("torch214").modules(
        main=f"""
        import os, torch, cuda_init_guard as guard
        torch.version.hip = {hip!r}
        guard.install(simulate_gpus=0)
        torch.version.hip = None
        torch.cuda.is_available()
        os.environ["HIP_VISIBLE_DEVICES"] = os.environ["ROCR_VISIBLE_DEVICES"] = "1"
        torch.cuda.is_available()
        print(*[finding.rule for finding in guard.findings()])
        """
    )
    assert project.python("main.py").out.strip() == marks


def test_the_ray_case_is_reported_before_torchs_error_which_gets_a_note(project):
    project.use("torch214").modules(
        main="""
        import os, torch
        torch.cuda.is_available()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        try:
            torch.cuda.init()
        except Exception as error:
            print(type(error).__name__, error, *error.__notes__, sep="|")
            raise
        """
    )
    settings = {"CUDA_INIT_GUARD": "warn", "CUDA_INIT_GUARD_SIMULATE_GPUS": "4"}
    result = project.python("main.py", env={"CUDA_VISIBLE_DEVICES": "", **settings})
    kind, message, note = result.out.split("|")
    assert (kind, message) == ("RuntimeError", "No CUDA GPUs are available")
    assert "at main.py:2, then main.py:3" in note
    before = result.err.partition("Traceback")[0]
    assert 'CUDA_VISIBLE_DEVICES: "" -> "0"' in before
    assert "Ray" in before


@BUILDS
def test_harmless_writes_and_children_are_silent(project, environment):
    harmless = """
        import multiprocessing, os, subprocess, torch
        from unittest import mock
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        torch.cuda.init()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        torch.cuda.current_device()
        with mock.patch.dict(os.environ, {"OTHER": "1"}):
            torch.cuda.current_device()
        with mock.patch.dict(os.environ, clear=True):
            pass
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        subprocess.run(["true"], preexec_fn=os.setsid)
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        torch.cuda.current_device()
        for method, target in (("fork", os.getpid), ("spawn", torch.cuda.init)):
            child = multiprocessing.get_context(method).Process(target=target)
            child.start(), child.join()
            assert child.exitcode == 0
        """
    project.use(environment).modules(steps=harmless)
    # run_path is no import, and a spawned child does not run it again.
    code = "import os, runpy, torch; runpy.run_path('steps.py')"
    assert project.run(*SIMULATED, command=[project.interpreter, "-c", code]).status == 0
    code += "; del os.environ['CUDA_VISIBLE_DEVICES']; torch.cuda.current_device()"
    control = project.run(*SIMULATED, command=[project.interpreter, "-c", code])
    assert control.sites() == ["stale-visible-devices steps.py:4"]


COUNT_THEN_NARROW = """
import os, torch
torch.cuda.device_count()  {culprit}
os.environ["CUDA_VISIBLE_DEVICES"] = "0"  {trigger}
{between}
print(torch.cuda.device_count())
"""


@pytest.mark.parametrize(
    ("environment", "between", "count"),
    [
        ("torch23", "", 4),
        ("torch23", "torch.cuda.device_count.cache_clear()", 1),
        ("torch214", "", 1),
    ],
)
def test_a_count_is_stale_only_where_torch_kept_it(project, environment, between, count):
    marks = {
        role: f"# {role}: stale-visible-devices" * (count == 4) for role in ("culprit", "trigger")
    }
    result = run(project, COUNT_THEN_NARROW.format(between=between, **marks), environment)
    assert result.out == f"{count}\n"


@BUILDS
def test_a_bad_fork_names_three_sites_and_only_the_child(project, environment):
    result = run(
        project,
        """
        import concurrent.futures, multiprocessing, os, torch
        def work():
            torch.cuda.init()
        print(os.getpid())
        torch.cuda.init()  # culprit: fork-after-init
        pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        pool.submit(work).result()  # trigger: fork-after-init
        """,
        environment,
    )
    [finding] = result.findings
    assert result.place(finding["use"]) == "main.py:3"
    assert "mp_context" in finding["fix"]
    assert int(result.out) not in [process["pid"] for process in finding["processes"]]
    assert result.err.index("fork-after-init") < result.err.index("Cannot re-initialize CUDA")


def test_a_fork_after_a_start_that_torch_never_saw(project):
    project.use("torch214").modules(
        backend=CU_INIT,
        main="import os, torch, backend\nif not os.fork(): torch.cuda.init()\nos.wait()",
    )
    result = project.run(*SIMULATED)
    assert result.sites() == ["early-init backend.py:1", "fork-after-init backend.py:1"]
    assert result.sites("trigger") == ["fork-after-init main.py:2"]
    assert "CUDA driver initialization failed" in result.err


def test_a_list_that_changes_after_a_start_that_torch_never_saw(project):
    narrow = "os.environ['CUDA_VISIBLE_DEVICES'] = '1'"
    project.use("torch214").modules(
        main=f"import os, torch\n{CU_INIT}\n{narrow}\ntorch.cuda.init()"
    )
    result = project.run(*SIMULATED)
    assert result.sites() == ["stale-visible-devices main.py:2"]
    assert result.sites("trigger") == ["stale-visible-devices main.py:3"]


def test_a_dataloader_worker_that_uses_cuda(project):
    result = run(
        project,
        """
        import torch
        torch.cuda.init()  # culprit: fork-after-init
        def start(_): torch.cuda.init()
        options = dict(num_workers=1, worker_init_fn=start, multiprocessing_context="fork")
        loader = torch.utils.data.DataLoader([1], **options)
        list(loader)  # trigger: fork-after-init
        """,
    )
    assert "multiprocessing_context" in result.findings[0]["fix"]


def test_workers_that_leave_cuda_alone_are_silent(project):
    source = """
        import gc, torch
        model = torch.nn.Linear(2, 2).cuda()
        kept = [torch.cuda.Stream(), torch.ones(2).pin_memory()]
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                gc.collect()
                return torch.ones(2){}
        options = dict(num_workers=1, pin_memory=True, multiprocessing_context="fork")
        for rows in torch.utils.data.DataLoader(Rows(), **options):
            model(rows.cuda(non_blocking=True)).sum().backward()
        """
    assert run(project, source.format("")).status == 0
    project.modules(main=source.format(" + model.bias[0].item()"))
    assert project.run(*SIMULATED).sites() == ["fork-after-init main.py:2"]


def test_spawned_workers_are_ranks_once_they_join_a_group(project, loopback_only):
    project.use("torch214").modules(
        main="""
        import torch
        def work(rank):
            torch.cuda.mem_get_info()  # culprit: stray-context
            torch.cuda.set_device(rank)
            torch.distributed.init_process_group("gloo", "file://group", rank=rank, world_size=2)
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        """.replace("file://group", f"file://{project.folder}/group")
    )
    result = project.run(*SIMULATED, command=[*loopback_only, project.interpreter, "main.py"])
    project.assert_marked(result)
    assert [process["rank"] for process in result.findings[0]["processes"]] == [1]
