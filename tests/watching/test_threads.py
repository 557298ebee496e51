"""Touches that an import leaves to another thread."""

import pytest

from support import CU_INIT, SIMULATED

POOL = """
from concurrent.futures import ThreadPoolExecutor
POOL = ThreadPoolExecutor(1)
POOL.submit(int).result()
"""


@pytest.mark.parametrize(
    ("work", "culprit"),
    [("lambda: driver.cuInit(0)", "delegates.py:3"), ("driver.cuInit, 0", "delegates.py:3")],
)
def test_work_that_an_import_hands_to_an_older_thread(project, work, culprit):
    project.modules(
        workers=POOL,
        delegates="import ctypes, workers\ndriver = ctypes.CDLL('libcuda.so.1')\n"
        f"workers.POOL.submit({work}).result()",
        later=CU_INIT,
        main="import workers\nimport delegates\nimport later",
    )
    assert project.run(*SIMULATED).sites() == [f"early-init {culprit}", "early-init later.py:1"]


def test_work_that_the_script_hands_over_is_not_early(project):
    project.modules(
        workers=POOL, main=f"import workers\nworkers.POOL.submit(exec, {CU_INIT!r}, {{}})"
    )
    assert project.run(*SIMULATED).status == 0
    assert project.run(*SIMULATED, "--until", "ready").status == 1


def test_a_thread_that_a_submodule_starts(project):
    project.write("pkg/__init__.py")
    project.write(
        "pkg/probe.py",
        f"""
        import threading
        def ask():
            {CU_INIT}  # culprit: early-init
        thread = threading.Thread(target=ask)
        thread.start(), thread.join()
        """,
    )
    project.modules(main="import pkg\nimport pkg.probe")
    project.assert_marked(project.run(*SIMULATED))


def test_an_import_that_is_cut_off_by_the_programs_end(project):
    project.modules(
        slow=f"import __main__, time\n__main__.begun.set()\ntime.sleep(60)\n{CU_INIT}",
        main="""
        import ctypes, threading
        begun = threading.Event()
        threading.Thread(target=__import__, args=["slow"], daemon=True).start(), begun.wait()
        """,
    )
    result = project.run(*SIMULATED)
    assert (result.status, "still importing" in result.notes) == (2, True)


@pytest.mark.torch
def test_a_touch_is_seen_while_another_thread_is_still_arming_the_guard(project):
    project.modules(
        probe="import torch\ntorch.cuda.is_available()  # culprit: early-init",
        main="""
        import sys, threading
        held, touched = threading.Event(), threading.Event()
        def slow_disk(event, args):  # Holds the second thread up while it loads the guard.
            if event == "import" and args[0].startswith("cuda_init_guard"):
                if threading.current_thread() is thread and not held.is_set():
                    held.set(), touched.wait(120)
        thread = threading.Thread(target=lambda: (__import__("ctypes"), held.set()))
        sys.addaudithook(slow_disk)
        thread.start(), held.wait()
        import probe
        touched.set(), thread.join()
        """,
    )
    project.assert_marked(project.run())
