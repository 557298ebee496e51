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
MAX_GPUS = 64
ALLOW_FILE = "allow"  # In a run's scratch folder, for a list that is too long for a variable.
MAX_PYPROJECT_BYTES = 1 << 20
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
    def gpus(self) -> str:
        """The capability of each simulated GPU, in the form that the simulator reads."""
        return ",".join((self.simulate_capability.split(",") * MAX_GPUS)[: self.simulate_gpus])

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


def load(arguments: "Mapping[str, Any]") -> Settings:
    """`arguments`, already parsed, win over the environment, which wins over the file."""
    return Settings(_from_file() | _from_environment() | dict(arguments))


def load_for_program(arguments: "Mapping[str, Any]", scratch: str | None) -> Settings:
    """As `load`, for a program that may be in production. A child has its run's `scratch`."""
    # A child has its parent's settings in its environment, whatever its working folder.
    stored = _from_file() if scratch is None else _long_allow_list(scratch)
    for name in ("simulate-gpus", "shield"):  # What a file says for CI must not alter production.
        stored.pop(name, None)
    return Settings(stored | _from_environment() | dict(arguments))


def _long_allow_list(scratch: str) -> "dict[str, Any]":
    """Without the file, as on another host, a process accepts less and never more."""
    if os.environ.get(variable("allow")) != "" or not os.path.isfile(f"{scratch}/{ALLOW_FILE}"):
        return {}
    from cuda_init_guard._system.platform import is_private

    if not is_private(os.lstat(scratch)):
        return {}
    with open(f"{scratch}/{ALLOW_FILE}", encoding="utf-8") as file:
        return {"allow": dict.fromkeys(file.read().split(","), "")}


def _from_environment() -> "dict[str, Any]":
    given = {}
    if keys := [key for key in os.environ if key.startswith(f"{SWITCH}_")]:
        from cuda_init_guard._base import unknown
        from cuda_init_guard._settings.options import OPTIONS, parse

        names = {variable(name): name for name in OPTIONS}
        if strangers := [key for key in keys if key not in names]:
            raise unknown("variable", strangers[0], names)
        given = parse({names[key]: os.environ[key].strip() or None for key in keys}, variable)
    word = os.environ.get(SWITCH, "")
    switched = switched_on(word, SWITCH)
    # A variable beats what the switch only implies.
    return given | switched if word.strip().lower() in MODES else switched | given


def _from_file() -> "dict[str, Any]":
    """The nearest [tool.cuda-init-guard]. A TOML parser is loaded only where one seems to be."""
    try:
        folder, below = os.getcwd(), ""
    except FileNotFoundError:
        return {}
    while folder != below:
        path = os.path.join(folder, "pyproject.toml")
        if os.path.isfile(path) and not _is_planted(path, folder):
            data = read_limited(path, MAX_PYPROJECT_BYTES)
            bare = data.translate(None, b" \t\"'\0-_").lower()
            if b"tool.cudainitguard" in bare or (b"[tool]" in bare and b"cudainitguard" in bare):
                from cuda_init_guard._settings.pyproject import read_table

                if (table := read_table(path, data)) is not None:
                    return table
        folder, below = os.path.dirname(folder), folder
    return {}


def _is_planted(path: str, folder: str) -> bool:
    """In a folder such as /tmp, anybody could leave a file that accepts every finding."""
    is_shared = os.stat(folder).st_mode & 0o1002 == 0o1002
    return is_shared and os.lstat(path).st_uid not in (0, os.geteuid())


def read_limited(path: str, limit: int) -> bytes:
    from cuda_init_guard._base import SetupError

    try:
        with open(path, "rb") as file:
            data = file.read(min(limit, os.fstat(file.fileno()).st_size or limit) + 1)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    if len(data) > limit:
        raise SetupError(f"{path}: the file is larger than the limit of {limit >> 20} MiB")
    return data
