"""The line that a report calls the user's is theirs, and is the one that has to move."""

import pytest

from support import CU_INIT, SIMULATED


def install(project, folder, files):
    project.write(f"{folder}/fast-1.2.dist-info/METADATA", "Name: fast\nVersion: 1.2\n")
    project.write(f"{folder}/fast-1.2.dist-info/RECORD", "".join(f"{name},,\n" for name in files))


@pytest.mark.parametrize("found_by", ["PYTHONPATH", "a .pth file"])
@pytest.mark.parametrize(
    ("listed", "entry", "distribution"),
    [
        (["fast/__init__.py", "fast/ops.py"], "app.py:2", "fast"),
        (["__editable__.fast-1.2.pth"], "vendor/fast/ops.py:1", None),
    ],
)
def test_a_file_is_a_librarys_if_a_record_lists_it(project, found_by, listed, entry, distribution):
    project.write("vendor/fast/__init__.py", "import fast.ops")
    project.write("vendor/fast/ops.py", CU_INIT)
    install(project, "vendor", listed)
    project.write("hooks/fast.pth", str(project.folder / "vendor"))
    if found_by == "PYTHONPATH":
        project.variables["PYTHONPATH"] = str(project.folder / "vendor")
    first = "pass" if found_by == "PYTHONPATH" else "import site; site.addsitedir('hooks')"
    project.modules(app=f"{first}\nimport fast")
    result = project.check("app", *SIMULATED)
    [finding] = result.findings
    assert [result.place(site) for site in finding["entries"]] == [entry]
    assert finding["culprit"]["distribution"] == distribution


def test_the_users_file_beside_installed_ones_is_still_theirs(project):
    install(project, ".", ["fast.py"])
    project.modules(fast=CU_INIT, app="import fast")
    result = project.check("app", *SIMULATED)
    assert (result.sites(), result.sites("entry")) == (
        ["early-init fast.py:1"],
        ["early-init app.py:1"],
    )


@pytest.mark.torch
def test_through_a_helper_the_lines_to_move_are_its_callers(project):
    project.modules(
        helpers="import torch\ndef probe():\n    return torch.cuda.is_available()",
        first="import helpers\nFAST = [helpers.probe() for _ in 'x']",
        second="import helpers\nclass Config:\n    name = 'x'\n    fast = helpers.probe()",
    )
    result = project.check("first", "second")
    [finding] = result.findings
    assert result.place(finding["entry"]) == "helpers.py:3"
    assert [result.place(site) for site in finding["entries"]] == ["first.py:2", "second.py:4"]
    assert finding["fix"].startswith("move first.py:2 and second.py:4 into the function")


@pytest.mark.cuda_build
def test_importing_the_trainer_is_one_short_block(project):
    code = "from transformers import Trainer"
    out = project.use("torch214").guard("check", "-c", code, *SIMULATED).out
    assert out.startswith(f"<string>:1  {code}")
    assert len(out.splitlines()) <= 25
    assert (out.count("Fix:"), out.count("─ torchao/")) == (1, 7)
