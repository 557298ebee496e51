"""The ways to arm the guard in this process, and what it does when the process ends."""

import atexit
import os
import sys

from cuda_init_guard._process import session as sessions
from cuda_init_guard._process.session import Session
from cuda_init_guard._run import FULL, QUIET, RUN_VARIABLE, Run
from cuda_init_guard._settings import Settings, load, load_for_program, switched_on

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

_hook_ran = False


def from_environment() -> None:
    """Called by cuda_init_guard.pth, which a virtual environment runs twice."""
    global _hook_ran
    if _hook_ran:
        return
    _hook_ran = True
    try:
        if RUN_VARIABLE in os.environ and _is_subinterpreter():
            return
        option = sys._xoptions.get("cuda_init_guard")
        if not isinstance(option, str):
            _arm({})
        elif arguments := switched_on(option, "-X cuda_init_guard"):
            _arm(arguments)
    except Exception as error:
        from cuda_init_guard._base import SetupError

        # `site` would print an exception and carry on unguarded.
        cause = error if isinstance(error, SetupError) else f"could not be armed: {error!r}"
        try:
            os.write(2, f"cuda-init-guard: {cause}\n".encode(errors="backslashreplace"))
        finally:
            getattr(os._exit, "__wrapped__", os._exit)(2)


def _is_subinterpreter() -> bool:
    """torch cannot load in one, and the main interpreter sees a start of the driver there."""
    signals: Any = sys.modules.get("_signal") or __import__("_signal")
    try:
        signals.signal(0, None)  # Refused either way, but first for the interpreter.
    except ValueError as error:
        return "main" in str(error)
    return False


def install(arguments: "Mapping[str, Any]") -> None:
    from cuda_init_guard._settings.options import parse

    _arm(parse(arguments, lambda key: f"install({key}=...)")).wake()


def uninstall() -> None:
    if session := sessions.current:
        guard = session.guard
        if session.run.folder and not session.run.started_here and (not guard or guard.window.open):
            session.journal.append(gap="uninstall() was called, so the rest was not watched.")
        session.close()


def _arm(arguments: "Mapping[str, Any]") -> Session:
    session = sessions.current
    if session and not session.temporary:
        settings = Settings(session.settings.given | dict(arguments))
        if "journal" in arguments:  # Whoever reads the old one must not miss what comes.
            session.run.folder = session.run.folder or session.settings.journal
        session.run = _place(session.run, settings)
        session.configure(settings)
    else:
        inherited = Run.from_text(os.environ.get(RUN_VARIABLE, ""))
        settings = load_for_program(arguments, inherited.scratch if inherited else None)
        if session:
            session.close()
        session = Session(settings, _place(inherited or Run.new(FULL), settings)).start()
        session.conclude = _conclude
        atexit.register(_at_exit, session)
        session.undo.append(lambda: atexit.unregister(_at_exit))
        if inherited:
            _excuse_helper(session)
    run = session.run
    session.export(settings.variables(run.make_scratch) | {RUN_VARIABLE: str(run)})
    if settings.mode != "warn":
        from cuda_init_guard._watch import exit_status

        session.undo += exit_status.remember_requests()
    return session


def _place(run: Run, settings: Settings) -> Run:
    """A process gives a verdict of its own where the top process would not give that one."""
    strict = settings.mode != "warn"
    if strict and not run.started_here and (run.mode != settings.mode or not run.top_can_read_us):
        run = run.nested()
    if run.started_here:
        run.mode = settings.mode
        if settings.wants_verdict:
            run.folder = run.folder or settings.journal or run.scratch
    return run


def _excuse_helper(session: Session) -> None:
    """Nobody should wait for multiprocessing's helpers, which outlive the program by design."""
    if session.keeps_evidence and "import main" in " ".join(sys.orig_argv):
        from cuda_init_guard._audit.commands import is_helper

        if is_helper(sys.orig_argv):
            session.journal.end()


def _at_exit(session: Session) -> None:
    crashed = getattr(sys, "last_value", None) is not None
    if status := session.end("error" if crashed else "exit"):
        from cuda_init_guard._watch import exit_status

        exit_status.force(status)


def _conclude(session: Session) -> int:
    """Returns the status to end with, where the program's own is 0."""
    settings, run, guard = session.settings, session.run, session.guard
    status = int(bool(guard and guard.recorder.raised))
    if run.started_here and (
        (guard and guard.recorder.needs_report)
        or (settings.journal and settings.mode != "warn")
        or settings.wants_report
        or os.path.lexists(run.scratch)
        or (run.folder and session.journal.failure)
    ):
        from cuda_init_guard._process.ending import conclude

        status = conclude(session) or status
    return 0 if settings.mode == "warn" else status


def enter_scope(kind: str, reason: str) -> "Callable[[BaseException | None], None]":
    """Starts a block of `allowed`, `forbid` or `shield`. Returns the function that ends it."""
    session = sessions.current or _arm_temporarily(kind)
    guard = session.wake()
    leave_scope = guard.enter_scope(kind, reason)

    def leave(error: BaseException | None) -> None:
        try:
            leave_scope(error)
        finally:
            if session.temporary and session is sessions.current and not guard.scopes.active:
                session.close()

    return leave


def _arm_temporarily(kind: str) -> Session:
    policy: dict[str, Any] = {}
    if kind == "forbid":
        given = load({}).given
        policy = {name: given[name] for name in ("allow", "baseline", "fail-on") if name in given}
    session = Session(Settings(policy), Run.new(QUIET))
    session.temporary = True
    session.start().wake().window.close()
    return session
