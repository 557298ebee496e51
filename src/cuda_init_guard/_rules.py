"""The rules, as pure functions of what was touched and what is frozen."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from cuda_init_guard._frames import Stack

READS_COUNT = "reads-count"
CACHES_COUNT = "caches-count"
POISONS_FORK = "poisons-fork"
STARTS_DRIVER = "starts-driver"
INITIALIZES_TORCH = "initializes-torch"
EFFECTS = (READS_COUNT, CACHES_COUNT, POISONS_FORK, STARTS_DRIVER, INITIALIZES_TORCH)

CUDA_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
ROCM_VARIABLES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_UNSET_MEANS = {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}

Effects = tuple[str, ...]
Devices = dict[str, str | None]  # The value of each variable that chooses devices.
Change = tuple[str, str | None, str | None]  # Variable, frozen value, current value.


class Touch:
    def __init__(
        self, call: str, effects: Effects, stack: Stack, devices: Devices, first: bool = False
    ) -> None:
        self.call = call
        self.effects = effects
        self.stack = stack or [("<unknown>", 0, "<unknown>", "")]
        self.devices = devices
        self.first = first


class Incident:
    """One breach of a rule. For a consequence rule, `touch` is the one that froze the state."""

    def __init__(
        self,
        rule: str,
        touch: Touch,
        *,
        trigger: Stack | None = None,
        use: Touch | None = None,
        changes: Iterable[Change] = (),
        detail: str = "",
    ) -> None:
        self.rule, self.touch, self.trigger, self.use = rule, touch, trigger, use
        self.changes = list(changes)
        self.detail = detail

    @property
    def level(self) -> str:
        harmless = self.rule == "early-device-count" and CACHES_COUNT not in self.touch.effects
        return "warning" if harmless else "error"


def only_counts(effects: Effects) -> bool:
    return set(effects) <= {READS_COUNT, CACHES_COUNT}


def combined(some: Iterable[str], others: Iterable[str]) -> list[str]:
    return sorted({*some, *others} & set(EFFECTS), key=EFFECTS.index)


def early_rule(effects: Effects) -> str:
    return "early-device-count" if only_counts(effects) else "early-init"


def changes(kept: str, frozen: Devices, now: Devices, variables: Iterable[str]) -> list[Change]:
    """The differences that make the state `kept` (the count, or the driver's list) wrong."""
    return [
        (name, frozen[name], now[name])
        for name in variables
        if _meaning(kept, name, frozen[name]) != _meaning(kept, name, now[name])
    ]


def _meaning(kept: str, name: str, value: str | None) -> object:
    if name in _UNSET_MEANS:
        return None if kept == CACHES_COUNT else value or _UNSET_MEANS[name]
    if value is None:
        return None
    entries = [entry.strip() for entry in value.split(",")]
    # An empty or negative entry ends the list.
    ends = (place for place, entry in enumerate(entries) if entry[:1] in ("", "-"))
    listed = entries[: next(ends, None)]
    return len(listed) if kept == CACHES_COUNT else listed


def relies_on(effects: Effects, initialized: bool) -> tuple[str, ...]:
    """Which frozen states a call's answer comes from. A fresh count comes from neither."""
    if INITIALIZES_TORCH in effects:
        return CACHES_COUNT, STARTS_DRIVER
    if STARTS_DRIVER in effects or (READS_COUNT in effects and initialized):
        return (STARTS_DRIVER,)
    return (CACHES_COUNT,) if CACHES_COUNT in effects else ()
