"""The `no_cuda_init` marker."""

from collections.abc import Generator

import pytest

import cuda_init_guard


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if not item.get_closest_marker("no_cuda_init"):
        return (yield)
    try:
        with cuda_init_guard.forbid():
            return (yield)
    except cuda_init_guard.EarlyCudaInitError as error:
        message = f"this test is marked no_cuda_init\n{error}"
    pytest.fail(message, pytrace=False)
