"""The ways to arm the guard in this process, and what it does when the process ends."""

import atexit
import os
import sys

from cuda_init_guard._base import SetupError
from cuda_init_guard._journal import FULL, QUIET, RUN_VARIABLE, Run
from cuda_init_guard._process import session as sessions
from cuda_init_guard._process.session import Session
from cuda_init_guard._settings import Settings, sources, switched_on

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
        option = sys._xoptions.get("cuda_init_guard")
        if not isinstance(option, str):
            _arm({})
        elif arguments := switched_on(option, "-X cuda_init_guard"):
            _arm(arguments)
    except SetupError as error:
        # `site` would print an exception and carry on unguarded.
        os.write(2, f"cuda-init-guard: {error}\n".encode(errors="backslashreplace"))
        os._exit(2)


def install(arguments: "Mapping[str, Any]") -> None:
    from cuda_init_guard._settings.options import parse

    _arm(parse(arguments, lambda key: f"install({key}=...)")).wake()


def _arm(arguments: "Mapping[str, Any]") -> Session:
    session = sessions.current
    if session and not session.temporary:
        session.configure(Settings(session.settings.given | dict(arguments)))
    else:
        inherited = Run.from_text(os.environ.get(RUN_VARIABLE, ""))
        settings = sources.load_for_program(arguments, is_child=bool(inherited))
        if session:
            session.close()
        session = Session(settings, inherited or Run.new(FULL)).start()
        atexit.register(_at_exit, session)
        session.undo.append(lambda: atexit.unregister(_at_exit))
    session.export(session.settings.variables() | {RUN_VARIABLE: str(session.run)})
    if session.settings.mode != "warn":
        from cuda_init_guard._watch import exit_status

        session.undo.append(exit_status.remember_requests())
    return session


def _at_exit(session: Session) -> None:
    settings, run = session.settings, session.run
    if session.guard:
        session.guard.finish()
    gate = settings.journal and settings.mode != "warn"
    wanted = gate or settings.output or settings.format != "text"
    eventful = session.guard and session.guard.recorder.needs_report
    if eventful or (run.started_here and (wanted or os.path.isdir(run.scratch))):
        from cuda_init_guard._process.ending import conclude

        conclude(session)


def enter_scope(reason: str | None) -> "Callable[[BaseException | None], None]":
    """Starts `allowed(reason)`, or `forbid()` for None. Returns the function that ends it."""
    session = sessions.current or _arm_temporarily()
    guard = session.wake()
    leave_scope = guard.enter_scope(reason)

    def leave(error: BaseException | None) -> None:
        try:
            leave_scope(error)
        finally:
            if session.temporary and session is sessions.current and not guard.scopes.active:
                session.close()

    return leave


def _arm_temporarily() -> Session:
    given = sources.load({}).given
    policy: dict[str, Any] = {
        name: given[name] for name in ("allow", "baseline", "fail-on") if name in given
    }
    session = Session(Settings(policy), Run.new(QUIET))
    session.temporary = True
    session.start().wake().window.close()
    return session
