"""`allow` and the baseline."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuda_init_guard._base import SetupError
from cuda_init_guard._model.finding import Finding, Site
from cuda_init_guard._policy import baseline
from cuda_init_guard._policy.verdict import Policy
from cuda_init_guard._settings import Settings, allow

ENTRY = '{"rule": "early-init", "module": "a", "function": "f"}'
CLEAN = f'{{"version": 1,\n "findings": [{ENTRY}]}}\n'
SECOND = CLEAN.replace(": 1", ": 2").replace('"f"', '"f", "entries": []')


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
    assert allow.matches(pattern, finding()) == matches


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
    baseline.write(path, map(baseline.Entry.of, findings[:-1]))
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
    assert baseline.read(str(tmp_path / "b.json")) == [baseline.Entry("early-init", "a", "f")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("]", ",]"), "not valid JSON at line 2"),
        ("", "not valid JSON at line 1"),
        ("[]", "top level: expected an object"),
        (CLEAN.replace(": 1", ": 3"), "version 3 is newer"),
        (CLEAN.replace(": 1", ": 2"), r"findings\[0\]: 'entries' is missing"),
        (CLEAN.replace('"f"', '"f", "entries": []'), "unknown key 'entries'"),
        (SECOND.replace("[]", "7"), "entries must be a list"),
        (SECOND.replace("[]", '["a"]'), "expected an object with module, function"),
        (SECOND.replace("[]", '[{"module": 1, "function": "f"}]'), "module must be text"),
        pytest.param(CLEAN.replace(": 1", ": " + "9" * 5000), "too long|newer", id="number"),
        pytest.param(CLEAN.replace(": 1", f': "{"9" * 5000}"'), "is newer", id="digits"),
        pytest.param("[" * 10**6, "nested too deeply", id="deep"),
        (CLEAN.replace("module", "modul"), r"findings\[0\]: unknown key 'modul'"),
        (CLEAN.replace("early-init", "early"), r"findings\[0\]: unknown rule"),
        pytest.param(CLEAN + " " * 2**23, "limit of 8 MiB", id="large"),
    ],
)
def test_a_bad_baseline_names_the_place_and_the_cause(tmp_path, text, words):
    (tmp_path / "b.json").write_text(text)
    with pytest.raises(SetupError, match=f"b.json: .*({words})"):
        baseline.read(str(tmp_path / "b.json"))
