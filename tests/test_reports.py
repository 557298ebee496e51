"""The four formats, and that text from users' code stays text in each."""

import json
import os
import pty
import re

import jsonschema
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cuda_init_guard import _report
from cuda_init_guard._model import Finding, Report, Site
from cuda_init_guard._report import github
from support import CU_INIT, SIMULATED, TESTS

SARIF = json.loads((TESTS / "schemas/sarif-2.1.0-rtm.5.json").read_bytes())


@pytest.fixture
def repository(project):
    """The user's line is in a subfolder, and the culprit in the repository's own virtualenv."""
    project.write(".git/HEAD")
    project.write(".venv/site-packages/fast.py", CU_INIT)
    project.write("my app/model.py", "import json\nimport fast")
    project.variables["PYTHONPATH"] = str(project.folder / ".venv/site-packages")
    return project


def check(project, *flags, **options):
    return project.guard("check", "model", *SIMULATED, *flags, cwd="my app", **options)


def test_json_has_the_contracts_fields(repository):
    report = json.loads(check(repository, "--format", "json").out)
    assert (report["schema"], report["conditions"]["gpus"]) == (1, "simulated")
    assert {"notes", "remedies"} <= set(report)
    [finding] = report["findings"]
    fields = "rule level call effects first count allowed fingerprint culprit entry trigger chain"
    assert {*fields.split(), "stack", "processes"} <= set(finding)
    assert {"file", "line", "function", "module", "distribution", "version"} <= set(
        finding["entry"]
    )
    assert set(finding["processes"][0]) == {"host", "pid", "rank"}


def test_github_annotates_the_users_line_and_adds_a_summary(repository):
    summary = repository.write("summary.md", "earlier\n")
    result = check(repository, "--format", "github", env={"GITHUB_STEP_SUMMARY": str(summary)})
    assert result.status == 1
    assert result.out.startswith("::error file=my app/model.py,line=2,title=early-init::")
    assert summary.read_text().startswith("earlier\n### cuda-init-guard")
    assert "| error | early-init | my app/model.py:2 | fast.py:1 |" in summary.read_text()


@pytest.mark.parametrize("flags", [[], ["--allow", "fast"]])
def test_sarif_is_valid_and_has_the_chain(repository, flags):
    log = json.loads(check(repository, "absent", "--format", "sarif", *flags).out)
    jsonschema.validate(log, SARIF)
    [run] = log["runs"]
    [result] = run["results"]
    place = result["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]) == (
        "my%20app/model.py",
        {"startLine": 2},
    )
    assert len(result["codeFlows"][0]["threadFlows"][0]["locations"]) == 2
    assert list(result["partialFingerprints"]) == ["cudaInitGuard/v1"]
    assert bool(result["suppressions"]) == bool(flags)
    assert not run["invocations"][0]["executionSuccessful"]
    del result["message"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(log, SARIF)


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_is_for_terminals(repository, variables, coloured):
    assert "\x1b" not in check(repository).out
    ours, theirs = pty.openpty()
    command = repository.interpreter, "-m", "cuda_init_guard", "check", "fast", *SIMULATED
    assert repository.start(*command, stdout=theirs, env={"TERM": "xterm", **variables}).wait() == 1
    assert (b"\x1b[" in os.read(ours, 65536)) == coloured
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    "variables", [{"LC_ALL": "C", "PYTHONUTF8": "0"}, {"PYTHONIOENCODING": "ascii"}]
)
def test_an_ascii_locale(repository, variables):
    repository.write("my app/model.py", "import fast  # naïve")
    result = check(repository, env=variables)
    assert (result.status, result.out.isascii()) == (1, True)
    assert "na\\xefve" in result.out
    assert "naïve" in check(repository, env={"LC_ALL": "C.UTF-8"}).out


def test_verbose_gives_whole_stacks(repository):
    assert "importlib" not in check(repository).out
    assert "importlib" in check(repository, "--verbose").out


def test_a_report_that_cannot_be_written_is_not_lost(repository):
    result = check(repository, "--output", "/proc/self/report.txt")
    assert result.status == 2
    assert "fast.py:1" in result.err
    assert "cannot write /proc/self/report.txt" in result.err


PIECES = ["\n", "\r", "::error::", "##[error]", "\x1b[2J", "\x9b", "%0A", ",line=9", "|", "`"]
PIECES += ["<img src=x>", "[a](b)", "\u2028", "\udcff", "\0", '"', " ", "{0}", "@team", "x"]


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join))
@example("".join(PIECES).replace("\0", ""))
def test_users_text_forges_nothing(words):
    name = words.replace("\0", "")  # No path holds one.
    site = Site(os.path.abspath(f"a{name}.py"), 1, words, words, words, words, words, name, "user")
    finding = Finding("stale-visible-devices", "error", "cuInit", [], True, site, site, site, site)
    finding.chain, finding.changes = [site], [("CUDA_VISIBLE_DEVICES", words, words)]
    report = Report({"gpus": "none", "torch": words}, [finding], [words], [words], unused=[words])

    lines = _report.render(report, "text").split("\n")
    assert all(line.isprintable() and not line.lstrip().startswith("::") for line in lines)
    assert not any("##[" in line for line in lines)

    commands = _report.render(report, "github").removesuffix("\n").split("\n")
    assert [line.split()[0] for line in commands] == ["::error"] * 2 + ["::notice"] * 2 + [
        "cuda-init-guard:"
    ]
    assert all(line.isprintable() and "##[" not in line for line in commands)
    assert re.fullmatch(r"error file=[^,:]*,line=1,title=[a-z-]+", commands[0].split("::")[1])

    summary = github.summary(report)
    assert not re.search(r"[<`\[@]", summary)
    assert [line.count("|") for line in summary.split("\n") if "|" in line] == [6, 6, 6]

    assert json.loads(_report.render(report, "json"))["findings"][0]["culprit"]["source"] == words
    [result] = json.loads(_report.render(report, "sarif"))["runs"][0]["results"]
    assert not re.search(r"(?<!\\)\[", result["message"]["text"])
