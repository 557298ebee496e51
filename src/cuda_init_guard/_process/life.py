"""An armed process among others: the evidence of its children, and every way it can end."""

import os
import sys

from cuda_init_guard._audit.journal import CRASHED, EXITED, REPLACED
from cuda_init_guard._system.interruptions import pass_on_interruption
from cuda_init_guard._watch.lifecycle import LifecycleWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from cuda_init_guard._audit.commands import Command
    from cuda_init_guard._process.armed import Living

_FATAL_SIGNALS = (1, 2, 3, 6, 9, 15)  # HUP, INT, QUIT, ABRT, KILL and TERM, on every POSIX system.
_REMEMBERED = 4096


class Life:
    """Tells the guard of forks and children, and journals what a reader needs to miss none."""

    def __init__(self, session: "Living") -> None:
        self._session = session
        self._pid = os.getpid()
        self._said: set[tuple[str, object]] = set()
        self.watch = LifecycleWatch(self)

    def _record(self, kind: str, value: object, **more: object) -> None:
        if self._session.keeps_evidence and (kind, value) not in self._said:
            if len(self._said) >= _REMEMBERED:
                self._said.clear()
            self._said.add((kind, value))
            self._session.journal.append(**{kind: value}, **more)

    def forking(self) -> None:
        self._pid = os.getpid()
        if self._session.keeps_evidence:
            self._session.journal.append(fork=True)
        if guard := self._session.guard:
            guard.forking()

    def forked(self) -> None:
        if guard := self._session.guard:
            guard.started_child()

    def in_child(self) -> None:
        self._said = set()
        self._session.forked(self._pid)
        if guard := self._session.guard:
            guard.in_child()

    def starting(self) -> None:
        if guard := self._session.guard:
            guard.look()
            guard.started_child()

    def started(self, pid: int | None, words: "Sequence[Any]", environment: "Any") -> None:
        if (command := self._followed(words, environment)) and pid:
            self._record("child", pid, command=str(command))

    def _followed(self, words: "Sequence[Any]", environment: "Any") -> "Command | None":
        """The command, if it is a Python whose journal must appear. Other doubts are recorded."""
        if not (self._session.keeps_evidence and self._session.run.follows_programs):
            return None
        from cuda_init_guard._audit.commands import Command

        try:
            command = Command(words, environment)
        except (TypeError, AttributeError) as error:  # Python's own call will say what is wrong.
            pass_on_interruption(error)
            return None
        if not command.concerns(self._session.run):
            return None
        if command.is_left_out:
            if command.is_python or command.names_python:
                self._record("note", f"`{command}` was left out, by CUDA_INIT_GUARD=off.")
        elif command.is_python:
            return command
        elif command.loses_guard and (command.names_python or command.is_shell):
            text = f"`{command}` was started without the guard, so no Python in it was watched."
            self._record("gap" if command.names_python else "note", text)
        return None

    def signalling(self, pid: int, number: int) -> None:
        if number in _FATAL_SIGNALS:
            if pid == os.getpid() and self._session.guard:
                self._session.guard.finish()
            self._record("stopped", pid)

    def losing_rights(self) -> None:
        if self._session.keeps_evidence:
            self._session.journal.hold()

    def exiting(self, status: int) -> int:
        if not isinstance(status, int):
            return status
        verdict = self._session.end(CRASHED if status else EXITED)
        return status if status % 256 else verdict

    def executing(self, execute: "Callable[..., Any]", *arguments: "Any") -> None:
        if len(arguments) < 2 or not _can_run(arguments[0]):
            execute(*arguments)  # It raises. os.execvp() tries each folder of PATH so.
        path, words, environment = arguments[0], arguments[1], next(iter(arguments[2:]), None)
        session = self._session
        command = self._followed([path, *words[1:]], environment)
        if command and command.loses_guard:
            self._record("gap", f"The program became `{command}`, which was not watched.")
            command = None
        # This Python, armed again under the same pid, carries the run on and gives its verdict.
        folder = os.path.dirname(sys.executable)
        carries_on = bool(command) and os.path.dirname(os.path.abspath(os.fsdecode(path))) == folder
        concluding = session.run.started_here and not carries_on
        verdict = session.end(
            REPLACED if command and not concluding else EXITED, concluding=concluding
        )
        if verdict:  # No status can be set after an exec, so a small parent stays to set it.
            from cuda_init_guard._system import supervise

            path = os.path.abspath(os.fsdecode(path))
            parent = [sys.executable, "-I", "-S", supervise.__file__, str(verdict), path, *words]
            arguments = sys.executable, parent, *arguments[2:]
        try:
            execute(*arguments)
        finally:
            session.resume()


def _can_run(path: "Any") -> bool:
    return isinstance(path, int) or (os.path.isfile(path) and os.access(path, os.X_OK))
