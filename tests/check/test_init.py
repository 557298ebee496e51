"""`init`, and the gate that it leaves behind."""

import pytest

from support import CU_INIT, SIMULATED, load_toml

OLD = b'[project]\nname = "pkg"  # Caf\xc3\xa9.\n\n[tool.other]\nlist = [\n  1,\n]\n'


@pytest.fixture
def project(project):
    project.write("pkg/__init__.py")
    project.write("pkg/a.py", CU_INIT)
    return project


def test_one_command_adopts_the_gate(project):
    project.write("pkg/extra.py", "import absent.sub")
    project.write("pkg/scripts/__init__.py", "raise SystemExit('usage')")
    project.write("pkg/scripts/c.py")
    (project.folder / "pyproject.toml").write_bytes(OLD)
    result = project.guard("init", "pkg/")
    assert result.status == 0
    assert "pkg.extra needs absent, which is not installed" in result.out
    assert result.out.count("Excluded") == 1
    assert "Excluded pkg.scripts: it raised SystemExit: usage" in result.out
    assert (project.folder / "pyproject.toml").read_bytes().startswith(OLD)
    assert load_toml(project.folder / "pyproject.toml")["tool"]["cuda-init-guard"] == {
        "baseline": "cuda-init-baseline.json",
        "fail-on-unused": True,
        "optional": ["absent"],
        "exclude": ["pkg.scripts"],
    }
    [gate] = [line.split()[1:] for line in result.out.splitlines() if "guard check" in line]
    assert gate == ["check", "--recursive", "pkg", "--simulate-gpus", "2"]
    assert project.guard(*gate).status == 0

    project.write("pkg/a.py")
    fixed = project.guard(*gate)
    assert (fixed.status, "--update-baseline" in fixed.out) == (1, True)
    assert "no longer matches: baseline early-init:pkg.a:<module>" in fixed.out
    assert project.guard(*gate, "--update-baseline").status == 0
    project.write("pkg/a.py", CU_INIT)
    assert "pkg/a.py:1" in project.guard(*gate).out


def test_an_entry_whose_module_was_not_reached_is_not_unused(project):
    project.write("pkg/b.py", f"import needed\n{CU_INIT}")
    project.modules(needed="", main="import pkg.a")
    assert project.guard("init", "pkg", "--optional=needed").status == 0
    (project.folder / "needed.py").unlink()

    def results():
        check = project.check("-r", "pkg", *SIMULATED)
        return check, project.check("pkg.a", *SIMULATED), project.run(*SIMULATED)

    assert [(result.status, result.report["unused"]) for result in results()] == [(0, [])] * 3
    project.write("pkg/a.py")
    gone = ["baseline early-init:pkg.a:<module>"]
    assert [(result.status, result.report["unused"]) for result in results()] == [(1, gone)] * 3


@pytest.mark.parametrize(
    "old",
    [None, OLD.rstrip(), OLD.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + OLD],
    ids=["none", "no last newline", "crlf", "bom"],
)
def test_pyproject_as_people_save_it(project, old):
    path = project.folder / "pyproject.toml"
    if old:
        path.write_bytes(old)
    assert project.guard("init", "pkg").status == 0
    assert path.read_bytes().startswith(old or b"[tool")
    assert path.read_bytes().count(b"\r") in (0, path.read_bytes().count(b"\n"))
    assert project.check("-r", "pkg", *SIMULATED).findings[0]["accepted_by"] == "baseline"


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("pyproject.toml", "[tool.cuda_init_guard]\nfail-on = 'error'", "overwrites nothing"),
        ("cuda-init-baseline.json", "mine", "overwrites nothing"),
        ("pyproject.toml", "[project\n", "not valid TOML"),
        ("pyproject.toml", "tool = {other = 1}\n", "cannot be added"),
        ("pkg/__init__.py", "import absent", "nothing was written: `import pkg` raised"),
    ],
)
def test_it_refuses_and_writes_nothing(project, name, text, words):
    project.write(name, text)
    before = {path: path.read_bytes() for path in project.folder.glob("*.*")}
    result = project.guard("init", "pkg")
    assert (result.status, words in result.err) == (2, True)
    assert {path: path.read_bytes() for path in project.folder.glob("*.*")} == before
