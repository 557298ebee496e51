"""The ways to arm the guard in this process, and what it does when the process ends."""

from __future__ import annotations

import atexit
import os
import sys

import cuda_init_guard
from cuda_init_guard import _settings
from cuda_init_guard._session import RUN_VARIABLE, Run, Session
from cuda_init_guard._settings import SetupError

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
        mode = None
        if isinstance(option, str):
            mode = _settings.switch_mode(option, "-X cuda_init_guard")
            if not mode:
                return
        _arm({"mode": mode} if mode else {})
    except SetupError as error:
        # `site` would print an exception and carry on unguarded.
        os.write(2, f"cuda-init-guard: {error}\n".encode(errors="backslashreplace"))
        os._exit(2)


def install(arguments: Mapping[str, Any]) -> None:
    _arm(_settings.parse(arguments, lambda key: f"install({key}=...)")).wake()


def _arm(arguments: Mapping[str, Any]) -> Session:
    session = cuda_init_guard._armed
    if session and not session.temporary:
        session.configure(_settings.Settings(session.settings.given | dict(arguments)))
    else:
        inherited = Run.from_text(os.environ.get(RUN_VARIABLE, ""))
        # A child has its parent's settings in its environment, whatever its working folder.
        # And a file that simulates GPUs for CI must not take the real ones from production.
        ignored = _settings.OPTIONS if inherited else ("simulate-gpus",)
        settings = _settings.load(arguments, not_from_file=ignored)
        cuda_init_guard.uninstall()
        session = Session(settings, inherited or Run.new("full")).start()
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
    spoke = session.guard and session.guard.recorder.has_news
    if spoke or (run.started_here and (wanted or os.path.isdir(run.scratch))):
        from cuda_init_guard._ending import conclude

        conclude(session)


def enter_scope(reason: str | None) -> Callable[[BaseException | None], None]:
    """Starts `allowed(reason)`, or `forbid()` for None. Returns the function that ends it."""
    session = cuda_init_guard._armed or _arm_temporarily()
    guard = session.wake()
    leave_scope = guard.enter_scope(reason)

    def leave(error: BaseException | None) -> None:
        try:
            leave_scope(error)
        finally:
            if session.temporary and session is cuda_init_guard._armed and not guard.scopes.active:
                session.close()

    return leave


def _arm_temporarily() -> Session:
    given = _settings.load({}).given
    policy: dict[str, Any] = {
        name: given[name] for name in ("allow", "baseline", "fail-on") if name in given
    }
    session = Session(_settings.Settings(policy), Run.new("quiet"))
    session.temporary = True
    session.start().wake().window.close()
    return session
