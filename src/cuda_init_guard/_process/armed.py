"""What the parts of the guard know of the session that woke them."""

from typing import Protocol

from cuda_init_guard._audit.journal import Writer
from cuda_init_guard._run import Run
from cuda_init_guard._settings import Settings
from cuda_init_guard._watch import ImportWatch


class Armed(Protocol):
    """An armed process. Its settings can change at any time, so they are read afresh."""

    settings: Settings
    run: Run
    imports: ImportWatch
    temporary: bool
    checked_packages: tuple[str, ...]

    @property
    def journal(self) -> Writer: ...

    @property
    def keeps_evidence(self) -> bool: ...


class Awake(Protocol):
    """What the guard is told of the process's life."""

    def forking(self) -> None: ...
    def in_child(self) -> None: ...
    def started_child(self) -> None: ...
    def look(self) -> None: ...
    def finish(self) -> None: ...


class Living(Armed, Protocol):
    """An armed process that can fork and end."""

    @property
    def guard(self) -> Awake | None: ...
    def forked(self, parent: int) -> None: ...
    def end(self, how: str, *, concluding: bool = True) -> int: ...
    def resume(self) -> None: ...
