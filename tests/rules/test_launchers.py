"""Real launchers, on loopback."""

import http.client
import signal
import socket
import subprocess

import pytest

from support import SIMULATED, TESTS, simulator_variables

pytestmark = pytest.mark.cuda_build
PROBE = "import torch\nFAST = torch.cuda.is_available()  # culprit: early-init"


@pytest.fixture(autouse=True)
def _environment(project):
    project.use("torch214")


def test_torchrun(project, loopback_only):
    project.modules(
        kernels=f"{PROBE} stale-visible-devices",
        train="""
        import os, kernels, torch
        rank = os.environ["LOCAL_RANK"]
        os.environ["CUDA_VISIBLE_DEVICES"] = rank  # trigger: stale-visible-devices
        torch.cuda.set_device(0)
        """,
    )
    torchrun = project.interpreter.with_name("torchrun"), "--nproc-per-node=2"
    result = project.run(
        *SIMULATED, command=[*loopback_only, *torchrun, "--master-addr=127.0.0.1", "train.py"]
    )
    project.assert_marked(result)
    assert result.status == 1
    for finding in result.findings:
        assert sorted(process["rank"] for process in finding["processes"]) == [0, 1]


@pytest.mark.parametrize(("flags", "status"), [(["--preload"], 500), ([], 200)])
def test_gunicorn(project, flags, status):
    project.modules(
        app=PROBE
        + "\ndef app(_, respond):\n    torch.cuda.init()\n    respond('200 OK', [])\n    return []"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [project.interpreter, "-m", "cuda_init_guard", "run", *SIMULATED, "--"]
        command += [project.interpreter.with_name("gunicorn"), "--no-control-socket", *flags]
        command += [f"--bind=fd://{listener.fileno()}", "app:app"]
        with project.start(*command, pass_fds=[listener.fileno()], stdout=subprocess.PIPE) as run:
            try:
                client = http.client.HTTPConnection(*listener.getsockname(), timeout=120)
                client.request("GET", "/")
                assert client.getresponse().status == status
            finally:
                run.send_signal(signal.SIGTERM)
            report = " ".join(run.stdout.read().decode().split())
    assert run.returncode == 1
    assert "app.py:2" in report
    assert ("fork-after-init" in report) == bool(flags)
    assert "spawn" not in report
    if flags:
        assert "drop gunicorn's --preload" in report.partition("fork-after-init")[2]


def test_a_jupyter_kernel(project):
    cells = [
        "%load_ext cuda_init_guard",
        "import torch\ntorch.cuda.is_available()",
        "import os\n%env CUDA_VISIBLE_DEVICES=1",
        "torch.cuda.init()",
    ]
    variables = simulator_variables("9.0,9.0") | {"HOME": str(project.folder)}
    shown = project.python(TESTS / "programs/notebook.py", *cells, env=variables).out
    assert "stale-visible-devices" in shown
    assert "Cell In[2]:2  torch.cuda.is_available()" in shown
    assert "Write:  Cell In[3]:2" in shown
    assert "restart the kernel" in " ".join(shown.split())


def test_ray(project, loopback_only):
    project.modules(
        quantizer=f"{PROBE} stale-visible-devices",
        engine="""
        import os, quantizer, torch
        def start():
            os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"  # trigger: stale-visible-devices
            try:
                torch.cuda.set_device(0)
            except RuntimeError as error:
                return str(error)
        """,
    )
    program = project.interpreter, TESTS / "programs/ray_actors.py", project.folder / "journal"
    done = project.call(*loopback_only, *program, env=simulator_variables("9.0,9.0"))
    assert str(["No CUDA GPUs are available"] * 2) in done.out
    result = project.merge("journal")
    project.assert_marked(result)
    assert [len(finding["processes"]) for finding in result.findings] == [2, 2]
    assert "Ray" in result.findings[1]["fix"]
    assert result.report["conditions"]["gpus"] == "simulated"
