"""Where settings come from, in which order, and how files are read as people save them."""

import pytest

from cuda_init_guard import _settings
from cuda_init_guard._settings import SetupError
from support import CU_INIT, SIMULATED

CLEAN = '[tool.cuda-init-guard]\nfail-on = "error"\nallow = ["a.b"]\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "pyproject.toml").write_bytes(data)
        return _settings.load({}).given

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace('["a.b"]', '"a.b"'),
        CLEAN.replace("fail-on", "fail_on"),
        CLEAN.replace("cuda-init-guard", "cuda_init_guard"),
        CLEAN.replace("cuda-init-guard", '"cuda-init-guard"'),
        CLEAN.replace('"error"', '" Error "'),
        '[tool]\ncuda-init-guard = {fail-on = "error", allow = [{module = "a.b"}]}',
    ],
)
def test_files_as_people_save_them(load, content):
    assert load(content) == {"fail-on": "error", "allow": {"a.b": ""}}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "untill = 'ready'", r"pyproject.toml:4: .*did you mean 'until'"),
        (CLEAN + "until = 'redy'", r"pyproject.toml:4: .*did you mean 'ready'"),
        (CLEAN + "fail_on = 'error'", "given twice"),
        (CLEAN + "until = \n", r"pyproject.toml: not valid TOML: .*line 4"),
        (CLEAN.replace('"a.b"', '{modul = "a"}'), "did you mean 'module'"),
        (CLEAN.replace('"a.b"', '"early-int:a"'), "did you mean 'early-init'"),
        (CLEAN.replace('"a.b"', "3"), r"pyproject.toml:3: .*expected \[RULE:\]MODULE"),
        (CLEAN.encode() + b"# caf\xe9", "pyproject.toml:4: not UTF-8"),
        pytest.param(CLEAN + "#" * 2**20, "larger than the limit of 1 MiB", id="large"),
    ],
)
def test_a_bad_file_names_the_place_and_the_cause(load, content, words):
    with pytest.raises(SetupError, match=words):
        load(content)


def test_a_flag_beats_the_environment_which_beats_the_file(project):
    project.write("pyproject.toml", "[tool.cuda-init-guard]\nformat = 'json'")
    project.write("deep/pyproject.toml", "[project]\nname = 'inner'")

    def starts(*flags, **variables):
        return project.guard("check", "json", *flags, env=variables, cwd="deep").out[:13]

    assert starts() == '{\n  "schema":'
    assert starts(CUDA_INIT_GUARD_FORMAT="sarif") == '{\n  "$schema"'
    assert starts("--format", "text", CUDA_INIT_GUARD_FORMAT="sarif")[0] == "n"


def test_the_file_sets_policy_but_never_switches_the_guard_on(project):
    project.modules(backend=CU_INIT)
    project.variables["CUDA_INIT_GUARD_SIMULATE_GPUS"] = "1"
    table = "[tool.cuda-init-guard]\nmode = 'fail'\n"
    project.write("pyproject.toml", table)
    assert (
        project.python("-c", "import sys; sys.exit('cuda_init_guard' in sys.modules)").status == 0
    )
    armed = "-c", "import cuda_init_guard as g; g.install(); import backend"
    assert project.python(*armed).status == 1
    project.write("pyproject.toml", table + "allow = [{module = 'backend', reason = 'vendored'}]")
    assert (project.python(*armed).status, project.python(*armed).err) == (0, "")
    assert project.check("backend", *SIMULATED).findings[0]["reason"] == "vendored"


def test_the_file_simulates_gpus_for_commands_but_not_for_an_armed_program(project):
    project.write("pyproject.toml", "[tool.cuda-init-guard]\nsimulate-gpus = 1")
    project.modules(main="print('simulator-' in open('/proc/self/maps').read())")
    assert project.run().out == "True\n"
    assert project.python("main.py", env={"CUDA_INIT_GUARD": "warn"}).out == "False\n"


def test_a_broken_file_stops_every_command(project):
    project.write("pyproject.toml", "[tool.cuda-init-guard\n")
    for command in (["check", "json"], ["run", "--", "true"], ["report", "."]):
        result = project.guard(*command)
        assert (result.status, "pyproject.toml: not valid TOML" in result.err) == (2, True)
