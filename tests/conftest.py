import sys

import pytest

pytest.register_assert_rewrite("support")

from support import HAS_GPU, TESTS, Project  # noqa: E402


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def loopback_only(project):
    prefix = "unshare", "-rn", sys.executable, TESTS / "programs/loopback_only.py"
    if (trial := project.call(*prefix, "true")).status:
        pytest.skip(f"no network namespace can keep this launcher to loopback: {trial.err}")
    return prefix


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("no_gpu") and HAS_GPU:
        pytest.skip("tests what the guard says on a machine with no GPU")
    if item.get_closest_marker("cpu_build"):
        import torch

        if torch.version.cuda:
            pytest.skip("needs the CPU-only build of torch")
