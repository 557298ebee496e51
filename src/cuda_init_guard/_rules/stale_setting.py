"""`stale-setting`."""

from __future__ import annotations

from cuda_init_guard._model.touch import STARTS_DRIVER, Incident
from cuda_init_guard._rules.fixes import Fix, Kind, restart_kernel
from cuda_init_guard._rules.read_once import READ_ONCE
from cuda_init_guard._rules.rule import Rule
from cuda_init_guard._rules.stale_visible_devices import WRITE_EARLIER
from cuda_init_guard._system.frames import STDLIB, TORCH, origin

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from cuda_init_guard._model.finding import Finding
    from cuda_init_guard._model.history import History
    from cuda_init_guard._model.touch import Change, Touch
    from cuda_init_guard._system.frames import Stack

_EXPORT = Kind("export", "set {subject} before Python starts")


class StaleSetting(Rule):
    """A variable is given a value after its one reading, and the process goes on to use CUDA."""

    name = "stale-setting"
    summary = "A variable was set after CUDA or torch had read it."
    variables = tuple(row.variable for row in READ_ONCE)
    trigger_label, use_label = "Write", "Use"

    def level(self, effects: Sequence[str]) -> str:
        return "warning"

    def touched(self, touch: Touch, history: History) -> Iterator[Incident]:
        if touch.asks and STARTS_DRIVER in touch.effects:
            for reader, changes in _ignored(history).items():
                write = history.writes.get((changes[0].variable, changes[0].new))
                yield Incident(self.name, reader, trigger=write, use=touch.stack, changes=changes)

    def awaits_use(self, history: History) -> bool:
        return not history.used_since_write and bool(_ignored(history))

    is_waiting = awaits_use

    def headline(self, finding: Finding) -> str:
        return f"{_names(finding)} was set after it had been read"

    def harm(self, finding: Finding) -> str:
        if any("backend:" in (change.new or "").replace(" ", "") for change in finding.changes):
            return (
                "torch chose its allocator at this line. It ignores the new one, or ends in "
                '"Allocator backend parsed at runtime != allocator backend parsed at load time".'
            )
        reader = "CUDA" if _names(finding).startswith("CUDA_") else "torch"
        return f"{reader} reads it once, at this line, and ignores the new value without a word."

    def fixes(self, finding: Finding) -> Iterator[Fix]:
        yield Fix(WRITE_EARLIER, finding.trigger, finding.own_line)
        yield Fix(_EXPORT, subject=_names(finding))
        yield from restart_kernel(finding)


def _ignored(history: History) -> dict[Touch, list[Change]]:
    """The new values that nobody will read, by the touch that read the old ones."""
    ignored: dict[Touch, list[Change]] = {}
    for row in READ_ONCE:
        reader = history.frozen_by.get(row.moment)
        change = history.change(row.variable, reader) if reader else None
        if not (reader and change and change.new) or history.torch_version < row.since:
            continue
        by_torch = _is_torchs(history.writes.get((change.variable, change.new), []))
        if row.part(change.old or "") != row.part(change.new) and not by_torch:
            ignored.setdefault(reader, []).append(change)
    return ignored


def _is_torchs(write: Stack) -> bool:
    """torch sets CUDA_MODULE_LOADING as it initialises, in time or not."""
    authors = (whose for frame in reversed(write) if (whose := origin(frame)) != STDLIB)
    return next(authors, None) == TORCH


def _names(finding: Finding) -> str:
    return " and ".join(change.variable for change in finding.changes)
