"""The settings, and the switch that turns the guard on.

Every armed interpreter imports this file and `sources`. The table in `options` loads only when
there is a value to parse.
"""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

SWITCH = "CUDA_INIT_GUARD"
MODES = ("warn", "raise", "fail")
ON_WORDS = ("1", "true", "on", "yes")
OFF_WORDS = ("", "0", "false", "off", "no")
MAX_CARDS = 64
ALLOW_FILE = "allow"  # In a run's scratch folder, for a list that is too long for a variable.
_LONGEST_VARIABLE = 16_000


def variable(name: str) -> str:
    return f"{SWITCH}_{name.upper().replace('-', '_')}"


class Settings:
    """The defaults are class attributes; `given` holds what somebody chose."""

    mode = "warn"
    until = "imports"
    fail_on = "warning"
    allow: "Mapping[str, str]" = {}  # noqa: RUF012  # Pattern -> reason. Never changed in place.
    baseline = ""
    shield = False
    precise = False
    optional: "Sequence[str]" = ()
    exclude: "Sequence[str]" = ()
    format = "text"
    output = ""
    journal = ""
    simulate_gpus = 0
    simulate_capability = "9.0"

    def __init__(self, given: "Mapping[str, Any]") -> None:
        self.given = dict(given)
        vars(self).update({name.replace("-", "_"): value for name, value in given.items()})

    def changed(self, **changes: "Any") -> "Settings":
        """A copy with these values; None restores a default."""
        given = self.given | {name.replace("_", "-"): value for name, value in changes.items()}
        return Settings({name: value for name, value in given.items() if value is not None})

    @property
    def cards(self) -> str:
        """The capability of each simulated card, in the form that the simulator reads."""
        return ",".join((self.simulate_capability.split(",") * MAX_CARDS)[: self.simulate_gpus])

    @property
    def wants_report(self) -> bool:
        return bool(self.output) or self.format != "text"

    @property
    def wants_verdict(self) -> bool:
        """Whether "clean" will be said, by a status, a report or whoever reads the journal."""
        return self.mode != "warn" or bool(self.journal) or self.wants_report

    def variables(self, make_scratch: "Callable[[], str]") -> dict[str, str]:
        """The environment that arms a child process with these settings."""
        variables = {SWITCH: self.mode} | {
            variable(name): ",".join(value) if isinstance(value, (dict, list)) else str(value)
            for name, value in self.given.items()
            if name != "mode"
        }
        if len(patterns := variables.get(variable("allow"), "")) > _LONGEST_VARIABLE:
            # The system limits a variable's length, and would refuse to start any process.
            path = f"{make_scratch()}/{ALLOW_FILE}"
            with open(draft := f"{path}.{os.getpid()}", "w", encoding="utf-8") as file:
                file.write(patterns)
            os.replace(draft, path)
            variables[variable("allow")] = ""
        return variables


def switched_on(word: str, where: str) -> "dict[str, Any]":
    """The settings that a value of the switch stands for; none for off."""
    clean = word.strip().lower()
    if clean == "shield":
        return {"mode": "warn", "shield": True, "fail-on": "harm"}
    if clean not in MODES + ON_WORDS + OFF_WORDS:
        from cuda_init_guard._base import SetupError, unknown

        raise SetupError(f"{where}: {unknown('mode', word, (*MODES, 'shield', 'on', 'off'))}")
    return {} if clean in OFF_WORDS else {"mode": clean if clean in MODES else "warn"}
