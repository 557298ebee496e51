"""What the parts of the guard know of the session that woke them."""

from typing import Protocol

from cuda_init_guard._journal import Run
from cuda_init_guard._journal.writer import Writer
from cuda_init_guard._settings import Settings
from cuda_init_guard._watch.imports import ImportWatch


class Armed(Protocol):
    """An armed process. Its settings can change at any time, so they are read afresh."""

    settings: Settings
    run: Run
    imports: ImportWatch
    temporary: bool
    checked_packages: tuple[str, ...]

    @property
    def journal(self) -> Writer: ...
