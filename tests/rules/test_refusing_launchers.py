"""Launchers that refuse to fork because CUDA is initialised. Their own errors name no culprit."""

import pytest

from support import SIMULATED

KERNELS = "import torch\ntorch.cuda.init()  # culprit: early-init fork-after-init"


@pytest.fixture
def run(project, loopback_only):
    return lambda: project.run(*SIMULATED, command=[*loopback_only, project.interpreter, "main.py"])


def harms(result):
    return [finding for finding in result.findings if finding["rule"] == "fork-after-init"]


FABRIC = """
import kernels
from {package} import Fabric
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp_fork")
fabric.launch(lambda _: print("launched"))  # trigger: fork-after-init
"""
TRAINER = """
import kernels
from {package} import LightningModule, Trainer
trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", logger=False)
trainer.fit(LightningModule())  # trigger: fork-after-init
"""


@pytest.mark.corpus
@pytest.mark.parametrize(
    ("program", "package"),
    [(FABRIC, "lightning"), (TRAINER, "lightning"), (TRAINER, "pytorch_lightning")],
    ids=["fabric", "trainer", "old-name"],
)
def test_lightning_refuses(project, run, program, package):
    project.use("lightning25").modules(kernels=KERNELS, main=program.format(package=package))
    result = run()
    assert "Lightning can't create new processes" in result.err
    [finding] = harms(result)
    assert result.place(finding["culprit"]) == "kernels.py:2"
    assert result.sites("trigger") == project.marked("trigger")
    assert result.report["complete"]


@pytest.mark.corpus
def test_a_newer_lightning_forks_and_refuses_only_in_a_poisoned_child(project, run):
    launch = FABRIC.format(package="lightning_fabric")
    project.use("lightning26").modules(kernels=KERNELS, main=launch)
    result = run()
    assert (result.out.count("launched"), harms(result), result.report["complete"]) == (2, [], True)
    project.modules(
        main=launch.replace("fabric =", "import os; os.fork() and exit(os.wait()[1] > 0)\nfabric =")
    )
    result = run()
    assert "Cannot re-initialize CUDA" in result.err
    assert [result.place(finding["culprit"]) for finding in harms(result)] == ["kernels.py:2"]


@pytest.mark.cuda_build
def test_accelerates_notebook_launcher(project, run):
    project.use("torch214").modules(
        kernels=KERNELS,
        main="""
        import kernels
        from accelerate import notebook_launcher
        def fail(): raise RuntimeError("the function's own error is no refusal")
        try: notebook_launcher(fail, num_processes=1)
        except RuntimeError: pass
        import bitsandbytes
        notebook_launcher(print, num_processes=2)  # trigger: fork-after-init
        """,
    )
    result = run()
    assert "Libraries known to initialize device" in result.err
    [finding] = harms(result)
    assert (result.place(finding["culprit"]), finding["count"]) == ("kernels.py:2", 1)
    assert result.sites("trigger") == project.marked("trigger")
    assert result.report["complete"]
