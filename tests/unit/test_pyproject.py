"""pyproject.toml, as people save it."""

import pytest

from cuda_init_guard import _settings
from cuda_init_guard._base import SetupError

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
