"""Real libraries give the culprits in corpus.toml, with GPUs and without."""

import pytest

from support import HAS_GPU, SIMULATED, TESTS, load_toml

CORPUS = load_toml(TESTS / "corpus.toml")


def tier(entry):
    return [pytest.mark.corpus, *[pytest.mark.cuda_build] * entry.get("quick", False)]


@pytest.mark.parametrize("flags", [(), SIMULATED], ids=["as-is", "simulated"])
@pytest.mark.parametrize("entry", [pytest.param(e, id=n, marks=tier(e)) for n, e in CORPUS.items()])
def test_library(project, entry, flags):
    project.use(entry["environment"]).variables["VLLM_NO_USAGE_STATS"] = "1"
    result = project.check("-c", entry["code"], *flags)
    errors = entry.get("errors", []) + entry.get("with_gpu", []) * bool(flags or HAS_GPU)
    expected = dict.fromkeys(errors, "error") | dict.fromkeys(entry.get("warnings", []), "warning")
    assert {result.place(f["culprit"]): f["level"] for f in result.findings} == expected
    assert result.status == bool(expected)


@pytest.mark.corpus
@pytest.mark.parametrize(
    ("name", "remedy", "verdict"),
    [
        ("trainer", "make torchao unimportable (uninstall it)", "fixes"),
        ("bitsandbytes", "set PYTORCH_NVML_BASED_CUDA_CHECK=1", "no-effect"),
        ("tvm-ffi", "set TVM_FFI_DISABLE_TORCH_C_DLPACK=1", "fixes"),
    ],
)
def test_remedies(project, name, remedy, verdict):
    entry = CORPUS[name]
    result = project.use(entry["environment"]).check("-c", entry["code"], "--suggest", *SIMULATED)
    assert {r["action"]: r["result"] for r in result.report["remedies"]}[remedy] == verdict
