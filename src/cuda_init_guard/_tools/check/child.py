"""The process in which one import is checked. `child FOLDER` does the job in that folder."""

import ast
import linecache
import os
import sys
import time
from _thread import get_ident
from contextlib import suppress
from importlib import import_module
from types import ModuleType

from cuda_init_guard._audit import records
from cuda_init_guard._audit.journal import Writer
from cuda_init_guard._model.touch import Touch
from cuda_init_guard._process import Session, install
from cuda_init_guard._rules import RULES
from cuda_init_guard._system.frames import capture, is_importing, package_of
from cuda_init_guard._tools.check import errors, jobs, server
from cuda_init_guard._tools.check.jobs import Job, Result, prefixes
from cuda_init_guard._tools.launch import GUARD_VARIABLES
from cuda_init_guard._watch import namespace_of

_CODE_FILE, _AT_LAST_STATEMENT = "<string>", "__at_last_statement__"
_THREAD_SECONDS = 0.5
_THREAD_NOTE = "An import left a thread running. What that thread did later was not seen."


def _arm(job: Job) -> Session:
    """Works without the .pth file too, and overrides a sitecustomize that called install()."""
    session = install({"mode": "warn"})
    # A library that asks its question in a subprocess does no harm to this process.
    for name in GUARD_VARIABLES:
        os.environ.pop(name, None)
    session.wake().findings.checked_packages = tuple(job.packages)
    sys.path[:], sys.argv[:] = job.path or sys.path, ["-c"]
    sys.modules.update(dict.fromkeys(job.blocked))  # type: ignore[arg-type]  # None: unimportable.
    return session


def _is_loaded(name: str) -> bool:
    return sys.modules.get(name) is not None


def _import(module: str) -> None:
    """In a copy, a module may be loaded although a package above it is not."""
    for name in prefixes(module):
        if not _is_loaded(name):
            import_module(name)


def _execute(code: str) -> None:
    """An exit is an error, unless it is the code's own last word: the rest would go unchecked."""
    linecache.cache[_CODE_FILE] = len(code), None, code.splitlines(True), _CODE_FILE
    sys.modules["__main__"] = main = ModuleType("__main__")
    tree = compile(code, _CODE_FILE, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    if tree.body and isinstance(tree.body[-1], ast.Expr | ast.Raise):
        tree.body[-1:-1] = ast.parse(f"{_AT_LAST_STATEMENT} = True").body
    try:
        exec(compile(tree, _CODE_FILE, "exec", dont_inherit=True), vars(main))
    except SystemExit as error:
        in_import = [f.function for f in errors.stack_of(error)].count("<module>") > 1
        if error.code not in (None, 0) or in_import or _AT_LAST_STATEMENT not in vars(main):
            raise


def _threads_end() -> bool:
    """Gives other threads a moment, and waits for as long as one of them imports."""
    deadline = time.monotonic() + _THREAD_SECONDS
    while others := [f for thread, f in sys._current_frames().items() if thread != get_ident()]:
        if time.monotonic() > deadline and not any(is_importing(capture(f)) for f in others):
            return False
        time.sleep(0.01)
    return True


def _do(session: Session, job: Job, folder: str) -> Result:
    session.configure(session.settings.changed(journal=os.path.join(folder, jobs.JOURNAL)))
    guard, pid, variables = session.wake(), os.getpid(), _torch_variables()
    if job.traced:
        guard.native.trace(frozenset(job.traced))
    error = missing = ""
    try:
        _import(job.module) if job.module else _execute(job.code)
    except BaseException as raised:
        sys.settrace(None)
        error, missing = errors.describe(raised), errors.missing_module(raised)
        with suppress(Exception):  # The import may have closed the stream.
            errors.show(raised)
        if job.expect_failure:
            _record_failure(session, os.path.join(folder, jobs.FAILURE), raised)
    if not (error or _threads_end()):
        guard.findings.note(_THREAD_NOTE)
    session.end(concluding=False)
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    if os.getpid() != pid:  # The import forked, and both sides came back.
        os._exit(0)
    if session.audit and session.audit.journal.failure:
        error, missing = error or f"OSError: {session.audit.journal.failure}", ""
    loaded = [name for name in job.below if all(map(_is_loaded, prefixes(name)))]
    facts = "torch" in sys.modules, _torch_variables() != variables
    return Result(error, missing, loaded, _package_paths(job), *facts)


def _torch_variables() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k.startswith(("TORCH_", "PYTORCH_"))}


def _package_paths(job: Job) -> dict[str, list[str]]:
    """A package may change its own `__path__`, which no listing beforehand can know."""
    paths = {}
    for name, module in sys.modules.copy().items():
        if package_of(name) in job.packages and "__path__" in (names := namespace_of(module)):
            with suppress(Exception):
                if names["__spec__"].name == name:  # Otherwise it is another package's alias.
                    paths[name] = [os.fspath(location) for location in names["__path__"]]
    return paths


def _record_failure(session: Session, folder: str, error: BaseException) -> None:
    touch = Touch("import", (), errors.stack_of(error), {})
    cause, findings = errors.describe(errors.causes(error)[-1]), session.wake().findings
    journal = Writer(session.run, folder)
    found = (i for rule in RULES.values() for i in rule.failed_without_devices(touch, cause))
    for number, incident in enumerate(found):
        journal.append(finding=records.encode(findings.build(incident)), id=number)
    journal.end()


def _leave_journal(session: Session) -> None:
    """A copy adds nothing to the journal of its original, and takes nothing from it."""
    session.settings, session.run.folder = session.settings.changed(journal=None, mode=None), ""
    assert session.audit
    session.audit.journal = Writer(session.run)
    session.resume()


def _main(folder: str) -> None:
    session = None
    while folder:
        job = Job(*jobs.receive(folder, jobs.JOB))
        session = session or _arm(job)
        result = _do(session, job, folder)
        wanted = not result.error and len(result.loaded) < len(job.below)
        fork = server.faithful_fork(session) if wanted else None
        jobs.send(folder, jobs.RESULT, result._replace(serves=bool(fork)))
        if folder := server.serve(folder, fork) if fork else "":
            _leave_journal(session)
    os._exit(0)  # A thread that the import left running must not hold the check up.


if __name__ == "__main__":
    _main(sys.argv[1])
