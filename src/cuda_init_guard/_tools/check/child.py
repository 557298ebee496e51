"""The process in which one import is checked.

`child FOLDER` does the job in that folder. `child` alone imports torch once, and then forks for
each folder named on standard input.
"""

import json
import linecache
import os
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from cuda_init_guard._journal import records
from cuda_init_guard._journal.writer import Writer
from cuda_init_guard._model.touch import Touch
from cuda_init_guard._process import session as sessions
from cuda_init_guard._process import startup
from cuda_init_guard._process.session import Session
from cuda_init_guard._rules import RULES
from cuda_init_guard._settings import SWITCH
from cuda_init_guard._system.frames import GUARD, GUARD_FOLDER, Frame, Stack, origin

JOB, RESULT, OUTPUT, JOURNAL = "job.json", "result.json", "output.log", "journal"
_CODE_FILE = "<string>"


def _arm() -> Session:
    """Works without the .pth file too, and overrides a sitecustomize that called install()."""
    startup.install({"mode": "warn"})
    # A library that asks its question in a subprocess does no harm to this process.
    for name in [name for name in os.environ if name.lstrip("_").startswith(SWITCH)]:
        if not name.endswith("_CARDS"):
            del os.environ[name]
    assert sessions.current
    return sessions.current


def _execute(job: dict[str, Any]) -> None:
    if job["module"]:
        import_module(job["module"])
        return
    code = job["code"]
    linecache.cache[_CODE_FILE] = len(code), None, code.splitlines(True), _CODE_FILE
    sys.modules["__main__"] = main = ModuleType("__main__")
    exec(compile(code, _CODE_FILE, "exec", dont_inherit=True), vars(main))


def _do_job(session: Session, folder: str) -> NoReturn:
    with open(os.path.join(folder, JOB), encoding="utf-8") as file:
        job = json.load(file)
    journal = os.path.join(folder, JOURNAL)
    # Where only a failure is looked for, the touches repeat those of the first pass.
    unread = os.path.join(folder, "unread")
    session.configure(
        session.settings.changed(journal=unread if job["expect_failure"] else journal)
    )
    session.checked_packages = tuple(job["packages"])
    sys.path[:], sys.argv[:] = job["path"] or sys.path, ["-c"]
    os.environ.update(job["variables"])
    sys.modules.update(dict.fromkeys(job["blocked"]))  # None makes a module unimportable.
    guard, pid, error = session.wake(), os.getpid(), ""
    if job["traced"]:
        guard.native.trace(frozenset(job["traced"]))
    try:
        _execute(job)
    except BaseException as raised:
        sys.settrace(None)
        exited = isinstance(raised, SystemExit) and raised.code in (None, 0)
        if not (exited and job["code"]):
            error = _describe(raised)
            traceback.print_exception(type(raised), raised, _users_part(raised))
            if job["expect_failure"]:
                _record_failure(session, journal, raised)
    guard.finish()
    if os.getpid() == pid:
        with open(os.path.join(folder, RESULT), "w", encoding="utf-8") as file:
            json.dump({"error": error}, file)
    with suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0)  # A thread that the import left running must not hold the check up.


def _record_failure(session: Session, folder: str, error: BaseException) -> None:
    touch = Touch("import", (), _stack_of(error), {})
    cause, ledger = _describe(_causes(error)[-1]), session.wake().recorder.ledger
    journal = Writer(folder, session.run.name, session.run.scratch)
    found = (i for rule in RULES.values() for i in rule.failed_without_devices(touch, cause))
    for number, incident in enumerate(found):
        journal.append(finding=records.encode(ledger.build(incident)), id=number)


def _describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:500]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def _users_part(error: BaseException) -> Any:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__package__") in (__package__, "importlib"):
        trace = trace.tb_next
    return trace


def _causes(error: BaseException) -> list[BaseException]:
    """Lazy modules wrap what an import raises."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause.__traceback__ and cause not in chain:
        chain.append(cause)
    return chain


def _stack_of(error: BaseException) -> Stack:
    lines: dict[Any, int] = {}
    for link in _causes(error):
        steps = dict(traceback.walk_tb(link.__traceback__))
        catcher = next(iter(steps))
        while catcher in lines:  # The cause's frames replace those of the `raise ... from`.
            lines.popitem()
        lines |= steps
    stack = [
        Frame(f.f_code.co_filename, line, f.f_code.co_name, f.f_globals.get("__name__", ""))
        for f, line in lines.items()
    ]
    return [f for f in stack if not f.file.startswith(GUARD_FOLDER) and origin(f) != GUARD]


def _serve(session: Session) -> None:
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    with suppress(ImportError):
        import_module("torch")
    if not session.wake().untouched:
        return  # The caller falls back on fresh interpreters.
    print(os.getpid(), file=answers)
    for line in requests:
        folder = json.loads(line)
        if (pid := os.fork()) == 0:
            os.setsid()
            print(os.getpid(), file=answers)
            requests.close()
            answers.close()
            output = os.open(os.path.join(folder, OUTPUT), os.O_WRONLY | os.O_CREAT)
            os.dup2(output, 1)
            os.dup2(output, 2)
            _do_job(session, folder)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=answers)


if __name__ == "__main__":
    if sys.argv[1:]:
        _do_job(_arm(), sys.argv[1])
    _serve(_arm())
