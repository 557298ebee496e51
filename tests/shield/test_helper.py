"""The shield's helper process: how often it runs, how it fails, and what it leaves behind."""

import textwrap

import pytest

from support import TESTS, simulator_variables

PRELUDE = """
import ctypes, os, signal, sys, threading, time
from cuda_init_guard._system import gpus

helpers = []
sys.addaudithook(lambda event, args: event == "os.posix_spawn" and helpers.append(args))

def majors():
    try:
        return [gpu.capability[0] for gpu in gpus.visible_gpus()]
    except gpus.UnavailableError as error:
        return str(error)

def leftovers():
    children = open(f"/proc/self/task/{os.getpid()}/children").read()
    return sorted(os.listdir("/proc/self/fd")), children

before = leftovers()
"""


def output(project, code, variables=None):
    program = f"{PRELUDE}{textwrap.dedent(code)}\nassert leftovers() == before"
    result = project.python("-c", program, env=variables or simulator_variables("8.0,9.0"))
    assert (result.status, result.err) == (0, "")
    return result.out.splitlines()


def test_it_runs_once_for_each_list_and_the_driver_stays_unstarted(project):
    code = """
    for listed in ("0,1", "1", "0,1", "", "1", "7"):
        os.environ["CUDA_VISIBLE_DEVICES"] = listed
        print(majors(), len(helpers))
    os.putenv("CUDA_VISIBLE_DEVICES", "0,1")
    os.putenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    print(majors(), len(helpers))
    print(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
    """
    expected = ["[9, 8] 1", "[8] 2", "[9, 8] 2", "[] 2", "[8] 2", "[] 3", "[8, 9] 4", "3"]
    assert output(project, code) == expected


def test_threads_share_one_question_and_nothing_forks(project):
    code = """
    os.register_at_fork(before=lambda: print("forked"))
    together, answers = threading.Barrier(8), []
    def ask():
        together.wait()
        answers.append(majors())
    threads = [threading.Thread(target=ask) for _ in range(8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    print(answers == [[9, 8]] * 8, len(helpers))
    """
    assert output(project, code) == ["True 1"]


def test_a_fork_in_the_middle_of_a_question_blocks_neither_side(project):
    code = """
    import warnings
    warnings.simplefilter("ignore")  # Of a fork with threads.
    spawning, forked, parent = threading.Event(), threading.Event(), os.getpid()
    def hold(event, _):
        if event == "os.posix_spawn" and os.getpid() == parent:
            spawning.set(), forked.wait()
    sys.addaudithook(hold)
    thread = threading.Thread(target=lambda: print(majors(), flush=True))
    thread.start(), spawning.wait()
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:  # It holds the lock and the helper's pipe.
        os.read(reading, 1), print(majors(), flush=True), os._exit(0)
    forked.set(), thread.join(), os.write(writing, b"."), os.waitpid(pid, 0)
    os.close(reading), os.close(writing)
    """
    assert output(project, code) == ["[9, 8]"] * 2


def test_it_ends_by_itself_and_the_program_may_collect_it_first(project):
    code = """
    ends = []
    def collect(*_):
        ends.append(os.wait()[1])
    def wait_for_the_handler(frame, event, _):  # Before the guard's own waitpid.
        while event == "call" and frame.f_code.co_name == "_ends" and not ends:
            time.sleep(0.01)
    signal.signal(signal.SIGCHLD, collect)
    sys.setprofile(wait_for_the_handler)
    print(majors(), ends)
    """
    assert output(project, code) == ["[9, 8] [0]"]


@pytest.mark.parametrize(
    "oddity",
    [
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "signal.signal(signal.SIGALRM, lambda *_: 0); signal.setitimer(0, 0.001, 0.001)",
        "os.close(0); os.close(2); before = leftovers()",
        "os.environ['LD_LIBRARY_PATH'] = os.environ['LD_PRELOAD'] = ''",
        "os.environ['CUDA_INIT_GUARD'] = 'raise'; os.environ['PYTHONHOME'] = '/nowhere'",
    ],
)
def test_in_an_odd_process(project, oddity):
    assert output(project, f"{oddity}\nprint(majors())\nsignal.setitimer(0, 0)") == ["[9, 8]"]


def broken_driver(project, fault):
    source = TESTS / "programs/shield_broken_driver.c"
    assert project.call("cc", "-shared", "-fPIC", "-olibcuda.so.1", source).status == 0
    return {"LD_LIBRARY_PATH": str(project.folder), "FAULT": fault}


@pytest.mark.parametrize(
    ("fault", "patience", "reason"),
    [
        ("hangs", 1, "the helper process gave no answer in 1 s"),
        ("dies", 60, "the helper process died before it answered"),
        ("fails", 60, "in the helper process, cuInit gave error 999"),
    ],
)
def test_a_failure_is_named_and_not_waited_for_twice(project, fault, patience, reason):
    code = f"gpus.PATIENCE = {patience}\nprint(majors(), majors(), len(helpers), sep='\\n')"
    assert output(project, code, broken_driver(project, fault)) == [reason, reason, "1"]


def test_an_interrupted_wait_leaves_nothing(project):
    code = """
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.addaudithook(lambda event, _: event == "os.posix_spawn" and signal.alarm(1))
    try:
        majors()
    except KeyboardInterrupt:
        print("interrupted")
    """
    assert output(project, code, broken_driver(project, "hangs")) == ["interrupted"]


@pytest.mark.parametrize(
    ("executable", "reason"),
    [("/usr/bin/uwsgi", "there is no Python"), ("/nowhere/python", "could not be run")],
)
def test_without_an_interpreter(project, executable, reason):
    [line] = output(project, f"sys.executable = {executable!r}\nprint(majors())")
    assert reason in line


@pytest.mark.cuda_build
def test_a_driver_too_old_for_torch_is_left_to_torch(project):
    project.modules(main="import kernels", kernels="import torch\ntorch.cuda.is_available()")
    result = project.use("torch23").run("--shield", env=broken_driver(project, "old"))
    assert [f["unshielded"] for f in result.findings] == [
        "the driver is too old for this build of torch"
    ]
