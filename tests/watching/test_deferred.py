"""An import inside one of the user's functions is the fix that we advise, and so is accepted."""

import sys

import pytest

from support import CU_INIT, SIMULATED

DEFERS = "def start():\n    import backend\n"


def verdicts(project, *flags, **sources):
    project.modules(backend=CU_INIT, other=CU_INIT, **sources)
    result = project.run(*SIMULATED, *flags)
    return result.status, {
        f"{f['rule']} {f['culprit']['module']}": f["reason"] for f in result.findings
    }


def test_it_is_accepted_and_leaves_the_window_open(project):
    deferred = {"early-init backend": "deferred"}
    assert verdicts(project, main=f"{DEFERS}start()") == (0, deferred)
    later = verdicts(project, main=f"{DEFERS}start()\nimport other")
    assert later == (1, deferred | {"early-init other": None})


@pytest.mark.parametrize(
    ("flags", "sources"),
    [
        ([], {"main": "import engine", "engine": f"{DEFERS}start()"}),
        (
            [],
            {"main": "import lazy\nlazy.backend", "lazy": "def __getattr__(name): import backend"},
        ),
        ([], {"main": "import lazy\nlazy.x", "lazy": f"{DEFERS}def __getattr__(name): start()"}),
        ([], {"main": "class Model:\n    import backend"}),
        (["--until", "ready"], {"main": f"{DEFERS}start()"}),
        ([], {"main": "import pickle\ndef load(): pickle.loads(b'cbackend\\nctypes\\n.')\nload()"}),
        ([], {"main": "import pkgutil\ndef load(): pkgutil.resolve_name('backend')\nload()"}),
    ],
    ids=[
        "inside-an-import",
        "getattr",
        "getattr-helper",
        "class-body",
        "until-ready",
        "pickle",
        "a-call",
    ],
)
def test_what_is_no_deferral(project, flags, sources):
    assert verdicts(project, *flags, **sources) == (1, {"early-init backend": None})


@pytest.mark.parametrize(
    "source",
    [
        "import importlib\ndef start(): importlib.import_module('backend')",
        *["lazy import backend\ndef start(): backend.ctypes"] * (sys.version_info >= (3, 15)),
    ],
)
def test_the_other_ways_to_defer(project, source):
    assert verdicts(project, main=f"{source}\nstart()") == (0, {"early-init backend": "deferred"})


def test_a_librarys_function_defers_nothing(project):
    project.write("site-packages/engine.py", DEFERS)
    project.variables["PYTHONPATH"] = str(project.folder / "site-packages")
    assert verdicts(project, main="import engine\nengine.start()")[0] == 1


def test_it_can_still_be_the_culprit_of_a_harm(project):
    main = f"{DEFERS}start()\nimport os\nos.environ['CUDA_VISIBLE_DEVICES'] = '1'\n{CU_INIT}"
    expected = {"early-init backend": "deferred", "stale-visible-devices backend": None}
    assert verdicts(project, main=main) == (1, expected)


def test_under_fail_on_harm_a_healthy_job_prints_nothing(project):
    project.modules(backend=CU_INIT, main="import backend")
    variables = {"CUDA_INIT_GUARD": "raise", "CUDA_INIT_GUARD_FAIL_ON": "harm"}
    variables["CUDA_INIT_GUARD_SIMULATE_GPUS"] = "2"
    healthy = project.python("main.py", env=variables)
    assert (healthy.status, healthy.err) == (0, "")
    project.modules(main=f"import backend, os\nos.environ['CUDA_VISIBLE_DEVICES'] = '1'\n{CU_INIT}")
    harmed = project.python("main.py", env=variables)
    assert (harmed.status, "stale-visible-devices" in harmed.err) == (1, True)
    assert "early-init" not in harmed.err
