"""`allow` and the baseline."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuda_init_guard import _allow, _baseline
from cuda_init_guard._model import Finding, Site
from cuda_init_guard._policy import Policy
from cuda_init_guard._settings import Settings, SetupError
from support import CU_INIT, SIMULATED, Project

BASELINE = ("--baseline", "baseline.json")
ENTRY = '{"rule": "early-init", "module": "a", "function": "f"}'
CLEAN = f'{{"version": 1,\n "findings": [{ENTRY}]}}\n'


def finding(module="pkg.ops.roi", function="probe", line=1, source=""):
    site = Site("/x.py", line, function, module, source=source)
    return Finding("early-init", "error", "torch.cuda.is_available", [], False, site)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [(p, True) for p in ("pkg", "pkg.ops", "pkg.*.roi", "early-init:pkg", "early-*:*", "pkg:probe")]
    + [(p, True) for p in ("early-init:pkg:pro*", "*:probe", "pkg:Class.probe")]
    + [(p, False) for p in ("pk", "ops", "pkg.op", "early-device-count:pkg", "pkg:other")],
)
def test_allow_patterns(pattern, matches):
    assert _allow.matches(pattern, finding()) == matches


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(
    lines=st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("fg")), min_size=1, max_size=8),
    chance=st.randoms(),
)
def test_a_baseline_accepts_moved_lines_and_fails_exactly_the_new_one(
    tmp_path_factory, lines, chance
):
    path = str(tmp_path_factory.mktemp("baseline") / "b.json")
    findings = [finding(*line, number, f"call({number})") for number, line in enumerate(lines)]
    new = findings[-1]
    _baseline.write(path, map(_baseline.Entry.of, findings[:-1]))
    chance.shuffle(findings)
    for moved in findings:
        moved.culprit = moved.culprit._replace(line=chance.randrange(999))
    assert Policy(Settings({"baseline": path})).apply(findings) == []
    assert [f for f in findings if f.fails] == [new]


@pytest.mark.parametrize(
    "data",
    [CLEAN.encode("utf-8-sig"), CLEAN.encode("utf-16"), CLEAN.replace("\n", "\r\n").encode()],
)
def test_baselines_as_people_save_them(tmp_path, data):
    (tmp_path / "b.json").write_bytes(data)
    assert _baseline.read(str(tmp_path / "b.json")) == [_baseline.Entry("early-init", "a", "f")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("]", ",]"), "not valid JSON at line 2"),
        ("", "not valid JSON at line 1"),
        ("[]", "top level: expected an object"),
        (CLEAN.replace(": 1", ": 2"), "version 2 is newer"),
        (CLEAN.replace("module", "modul"), r"findings\[0\]: unknown key 'modul'"),
        (CLEAN.replace("early-init", "early"), r"findings\[0\]: unknown rule"),
        pytest.param(CLEAN + " " * 2**23, "limit of 8 MiB", id="large"),
    ],
)
def test_a_bad_baseline_names_the_place_and_the_cause(tmp_path, text, words):
    (tmp_path / "b.json").write_text(text)
    with pytest.raises(SetupError, match=f"b.json: .*{words}"):
        _baseline.read(str(tmp_path / "b.json"))


def test_adopting_the_gate(project):
    project.modules(b=f"def probe():\n    {CU_INIT}\nprobe()", a=CU_INIT, new=CU_INIT)
    first = project.check("b", "a", *SIMULATED, *BASELINE, "--update-baseline")
    assert first.status == 0
    assert [row["module"] for row in json.loads(project.read("baseline.json"))["findings"]] == [
        "a",
        "b",
    ]

    moved = Project(shutil.copytree(project.folder, project.folder / "another/checkout"))
    moved.modules(b=f"\n# upgraded\ndef probe():\n    pass\n    {CU_INIT}; 1\nprobe()")
    later = moved.check("b", "a", "new", *SIMULATED, *BASELINE)
    assert later.status == 1
    assert [f["allowed"] for f in later.findings] == [True, True, False]
    assert [f["fingerprint"] for f in later.findings[:2]] == [
        f["fingerprint"] for f in first.findings
    ]

    fixed = moved.check("json", *BASELINE, "--allow", "gone")
    assert fixed.status == 0
    stale = ["allow gone", "baseline early-init:a:<module>", "baseline early-init:b:probe"]
    assert fixed.report["unused"] == stale


def test_an_update_keeps_reasons_and_needs_a_run_that_checked(project):
    project.modules(a=CU_INIT, main="import a; exit(3)")
    reasoned = ENTRY.replace('"f"', '"<module>", "reason": "upstream"')
    project.write("baseline.json", CLEAN.replace(ENTRY, reasoned))
    assert project.check("a", *SIMULATED, *BASELINE, "--update-baseline").status == 0
    before = project.read("baseline.json")
    assert json.loads(before)["findings"][0]["reason"] == "upstream"
    crashed = project.check("json", "absent", *BASELINE, "--update-baseline")
    assert (crashed.status, "was not written" in crashed.notes) == (2, True)
    assert project.run(*SIMULATED, *BASELINE, "--update-baseline").status == 3
    assert project.read("baseline.json") == before


def test_a_write_that_fails_leaves_the_old_baseline(project):
    project.write("baseline.json", CLEAN)
    code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9)); "
    code += "from cuda_init_guard import _baseline; _baseline.write('baseline.json', [])"
    assert "cannot write baseline.json" in project.python("-c", code).err
    assert project.read("baseline.json") == CLEAN
    assert [path.name for path in project.folder.iterdir()] == ["baseline.json"]


@pytest.mark.torch
@pytest.mark.parametrize("accepted", [("--allow", "first"), BASELINE])
def test_an_accepted_finding_does_not_raise_or_hide_a_later_one(project, accepted):
    probe = "import torch; torch.cuda.device_count(), torch.cuda.is_available()"
    project.modules(first=probe, second=probe, main="import first; print('past'); import second")
    if accepted == BASELINE:
        project.check("first", *BASELINE, "--update-baseline")
    result = project.run("--mode", "raise", *accepted)
    assert result.out == "past\n"
    assert [(f["culprit"]["module"], f["allowed"]) for f in result.findings] == [
        ("first", True),
        ("second", False),
    ]
