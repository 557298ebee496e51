"""What has happened in a process so far."""

from cuda_init_guard._model.touch import CACHES_COUNT, POISONS_FORK, STARTS_DRIVER, Touch, Variables
from cuda_init_guard._system.frames import Stack

_LASTING = (CACHES_COUNT, POISONS_FORK, STARTS_DRIVER)
_REMEMBERED_WRITES = 256


class History:
    """All that a rule may know of the past. The guard writes it, and rules only read."""

    def __init__(self, variables: Variables, device_variables: tuple[str, ...]) -> None:
        self.frozen_by: dict[str, Touch] = {}  # Effect -> the first touch that had it.
        # Replaced, never changed in place: touches keep the one that they saw.
        self.variables = variables
        self.device_variables = device_variables  # Those that choose this vendor's cards.
        self.writes: dict[tuple[str, str | None], Stack] = {}
        self.bad_fork: Stack | None = None  # In a poisoned child, the parent's stack at the fork.
        self.initialized = False  # torch's own flag.
        self.driver_has_devices = False
        self.initialized_since_write = False

    def add(self, touch: Touch) -> None:
        for effect in _LASTING:
            if effect in touch.effects:
                self.frozen_by.setdefault(effect, touch)

    def wrote(self, name: str, value: str | None, stack: Stack) -> None:
        self.variables = {**self.variables, name: value}
        self.initialized_since_write = False
        # mock.patch.dict unsets and resets every variable. That does not make it the author.
        restoring = any(frame.function == "_unpatch_dict" for frame in stack)
        if not (restoring and (name, value) in self.writes):
            if len(self.writes) >= _REMEMBERED_WRITES:
                self.writes.clear()
            self.writes[name, value] = stack
