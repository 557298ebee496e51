"""Follows how a process starts others, signals them, and ends without its exit handlers."""

import os
import sys
from _thread import get_ident

from cuda_init_guard._watch.hooks import Hook, hook_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Protocol

    class Observer(Protocol):
        """Whoever is told. A command's `environment` is None where it inherits this one."""

        def forking(self) -> None: ...
        def forked(self) -> None: ...
        def in_child(self) -> None: ...
        def starting(self) -> None: ...
        def started(self, pid: int | None, command: Any, environment: Any) -> None: ...
        def executing(self, execute: Callable[..., Any], *arguments: Any) -> None: ...
        def signalling(self, pid: int, number: int) -> None: ...
        def losing_rights(self) -> None: ...
        def exiting(self, status: int) -> int: ...


_PRIVILEGES = ("setuid", "seteuid", "setreuid", "setresuid", "chroot")
_SIGABRT = 6
# Python never forgets a fork hook, so one set serves every watch that there will be.
_watch: "LifecycleWatch | None" = None


def _at_fork(event: str) -> "Callable[[], None]":
    def tell() -> None:
        # subprocess runs these hooks for a `preexec_fn`, in a child that is about to exec.
        if _watch and get_ident() not in _watch.spawning:
            getattr(_watch.observer, event)()

    return tell


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_at_fork("forking"),
        after_in_parent=_at_fork("forked"),
        after_in_child=_at_fork("in_child"),
    )


class LifecycleWatch:
    """Hooks on the functions of `os` and `subprocess` through which all of that happens."""

    def __init__(self, observer: "Observer") -> None:
        global _watch
        _watch, self.observer = self, observer
        self.spawning: set[int] = set()  # Threads.
        handlers: dict[str, Callable[..., Any]] = {
            "_exit": lambda original, status: original(observer.exiting(status)),
            "execv": observer.executing,
            "execve": self._execve,
            "abort": self._abort,
            "system": self._system,
            **dict.fromkeys(("kill", "killpg"), self._kill),
            **dict.fromkeys(("posix_spawn", "posix_spawnp"), self._posix_spawn),
            **dict.fromkeys(_PRIVILEGES, self._drop_rights),
        }
        self._hooks = hook_all(os, handlers)
        self._hooked_subprocess = False
        self.hook_subprocess()

    def hook_subprocess(self) -> None:
        """Once its C half has loaded. Loading it here would slow every start."""
        if self._hooked_subprocess or not (module := sys.modules.get("_posixsubprocess")):
            return
        self._hooked_subprocess = True
        self._hooks.append(Hook(module, "fork_exec", self._fork_exec))
        self._hooks += hook_all(sys.modules.get("subprocess"), {"_fork_exec": self._fork_exec})

    def remove(self) -> None:
        global _watch
        _watch = None
        while self._hooks:
            self._hooks.pop().remove()

    def _fork_exec(self, original: "Any", /, *args: "Any") -> int:
        if (thread := get_ident()) in self.spawning:
            return original(*args)  # type: ignore[no-any-return]
        self.observer.starting()
        self.spawning.add(thread)
        try:
            pid: int = original(*args)
        finally:
            self.spawning.discard(thread)
        command, executables, _, _, folder, pairs = args[:6]
        environment = None if pairs is None else dict(pair.split(b"=", 1) for pair in pairs)
        # subprocess learns only later that the child could not start, so this foresees it.
        start = os.fsencode(folder or ".")
        paths = (os.path.join(start, path) for path in executables if os.path.isdir(start))
        if found := next((path for path in paths if os.access(path, os.X_OK)), None):
            self.observer.started(pid, [found, *(command or ())[1:]], environment)
        return pid

    def _posix_spawn(self, original: "Any", /, *args: "Any", **kwargs: "Any") -> int:
        self.observer.starting()
        pid: int = original(*args, **kwargs)
        path, command, environment = args
        self.observer.started(pid, [path, *command[1:]], environment)
        return pid

    def _system(self, original: "Any", /, command: "Any") -> "Any":
        self.observer.starting()
        self.observer.started(None, ["sh", "-c", command], None)
        return original(command)

    def _execve(self, original: "Any", /, path: "Any", argv: "Any", env: "Any") -> None:
        self.observer.executing(original, path, argv, env)

    def _kill(self, original: "Any", /, *args: "Any") -> None:
        if len(args) == 2 and all(isinstance(arg, int) for arg in args):
            self.observer.signalling(abs(args[0]) or os.getpid(), args[1])
        original(*args)

    def _abort(self, original: "Any") -> None:
        self.observer.signalling(os.getpid(), _SIGABRT)
        original()

    def _drop_rights(self, original: "Any", /, *args: "Any", **kwargs: "Any") -> None:
        if get_ident() not in self.spawning:
            self.observer.losing_rights()
        original(*args, **kwargs)
