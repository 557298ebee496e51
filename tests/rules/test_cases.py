"""The programs in tests/cases give exactly their marked findings."""

import shutil

import pytest

from support import TESTS, load_toml, simulator_variables

CASES = load_toml(TESTS / "cases/cases.toml")
ENVIRONMENTS = {"2.3": "torch23", "2.14": "torch214"}
COMPUTING = {"PYTHONPATH": str(TESTS / "programs/computing")}


def needing(case):
    return pytest.mark.torch if case["torch"] == "cpu" else pytest.mark.cuda_build


@pytest.mark.parametrize("name", [pytest.param(n, marks=needing(c)) for n, c in CASES.items()])
def test_case(project, loopback_only, name):
    case = CASES[name]
    shutil.copytree(TESTS / "cases" / name, project.folder, dirs_exist_ok=True)
    if case["torch"] in ENVIRONMENTS:
        project.use(ENVIRONMENTS[case["torch"]])
    project.variables |= dict(setting.split("=") for setting in case.get("env", ()))
    gpus = simulator_variables(",".join(["9.0"] * case["gpus"])) if case["gpus"] else {}

    command = *loopback_only, project.interpreter, "main.py"
    unguarded = project.call(*command, env=gpus and gpus | COMPUTING)
    result = project.run("--simulate-gpus", case["gpus"], *case.get("flags", ()), command=command)

    assert case["unguarded"] in unguarded.out + unguarded.err
    assert case["unguarded"] in result.out + result.err
    expected = project.marked() + [f"{r} {file}:{n}" for r, file, n in case.get("outside", ())]
    found = result.sites()
    assert found == sorted(expected)
    assert result.sites("trigger") == project.marked("trigger")
    assert result.status == (unguarded.status or int(bool(expected)))


@pytest.mark.cuda_build
def test_the_headline_report_is_short_and_names_every_hop(project):
    code = "from transformers import AutoImageProcessor"
    result = project.use("torch23").guard("check", "-c", code)
    assert result.status == 1
    assert len(result.out.splitlines()) <= 30
    wanted = [code, "your line", "transformers/", "torchvision/ops/roi_align.py:4"]
    wanted += ["torchvision 0.18.0", "torch/_dynamo/device_interface.py:198", "Harm:", "Fix:"]
    places = [result.out.index(words) for words in wanted]
    assert places == sorted(places)
    assert "importlib" not in result.out
