"""The bytecode reading behind `uncalled-probe`, which differs between Python versions."""

import sys
from types import SimpleNamespace

import pytest

from cuda_init_guard._rules.uncalled_probe import is_forgotten_call

FORGOTTEN = [
    "if cuda.probe: pass",
    "if not cuda.probe: pass",
    "x = 1 if cuda.probe else 0",
    "x = cuda.probe and 1",
    "x = not cuda.probe",
    "x = bool(cuda.probe)",
    "assert cuda.probe",
    "while cuda.probe: break",
    "use_cuda = cuda.probe\n    if use_cuda: pass",
    "gpu = cuda.probe; x = 1 if gpu else 0",
    "gpu = cuda.probe\n    x = max(cuda, 8 if gpu else 0, key=id)",
    "x = 0\n    gpu = cuda.probe\n    y = x, not gpu",
]
DELIBERATE = [
    "if getattr(cuda, 'probe', None): pass",
    "found = getattr(cuda, 'probe', None)\n    if found: pass",
    "found = cuda.probe\n    if found: found()",
    "x = (argument or int)()",
    "found, spare = cuda.probe, 1\n    if found: return spare + found()",
    "spare = 1\n    found = cuda.probe\n    if found: return spare + found()",
    "found = cuda.probe\n    return found and found()",
    "found = cuda.probe\n    if found: return lambda: found()",
]


@pytest.mark.parametrize("body", FORGOTTEN + DELIBERATE)
def test_bodies(body):
    verdicts = []

    class Tested:
        def __call__(self):
            return 0

        def __bool__(self):
            verdicts.append(is_forgotten_call(sys._getframe(1), "probe"))
            return True

    scope = {}
    exec(f"def f(cuda, argument):\n    {body}", scope)
    scope["f"](SimpleNamespace(probe=Tested()), Tested())
    assert verdicts == [body in FORGOTTEN]
