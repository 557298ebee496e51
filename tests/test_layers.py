"""Data flows one way, and imports point the other: a layer imports only from those below it."""

import ast

from support import ROOT

PACKAGE = ROOT / "src/cuda_init_guard"
# Lowest first. docs/architecture.md explains them.
LAYERS = [
    "_settings _files _frames _rules _frozen _model _decorate _cards stateless",
    "_simulate",
    "_watch",
    "_blame _distributions",
    "_journal _journal_reader _merge",
    "_allow _baseline _policy _pyproject",
    "_report",
    "_recorder _guard _session _startup _ending __init__",
    "_launch _check _doctor",
    "_cli __main__",
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}
# Deferred to the moment of use, so that starting Python stays cheap.
LAZY_UPWARD = {("_settings", "_allow"), ("_settings", "_pyproject"), ("__init__", "_check")}


def imported_parts(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*getattr(node, "module", "").split("."), *alias.name.split(".")]
                top, part, *_ = [*filter(None, path), ""]
                if top == "cuda_init_guard" and part in HEIGHT:
                    yield part


def upward(name, source):
    return {(name, part) for part in imported_parts(source) if HEIGHT[part] > HEIGHT[name]}


def test_no_layer_imports_from_above():
    found = set()
    for path in PACKAGE.rglob("*.py"):
        found |= upward(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path.read_text())
    assert found == LAZY_UPWARD


def test_every_form_of_import_would_be_caught():
    for statement in (
        "import cuda_init_guard._report.text",
        "from cuda_init_guard import _report",
        "def f():\n    from cuda_init_guard._report.text import block",
    ):
        assert upward("_rules", statement) == {("_rules", "_report")}


def test_only_the_contract_is_public():
    names = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith("_")}
    assert names == {"stateless", "py"}
