"""Pure logic, on plain records: no torch, and no process."""

import subprocess

import pytest


@pytest.fixture(autouse=True)
def _no_process(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("it started a process"))
