"""The settings: one table, read from arguments, the environment and pyproject.toml.

Every armed interpreter imports this module, so it imports nothing at the top but `os`.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Mapping
    from typing import Any

SWITCH = "CUDA_INIT_GUARD"
CARDS_VARIABLE = "_CUDA_INIT_GUARD_CARDS"  # c/cards.h reads it too.
MODES = ("warn", "raise", "fail")
ON_WORDS = ("1", "true", "on", "yes")
OFF_WORDS = ("", "0", "false", "off", "no")
FORMATS = ("text", "json", "sarif", "github")
RULES = (
    "early-device-count",
    "early-init",
    "stale-visible-devices",
    "fork-after-init",
    "uncalled-probe",
    "import-needs-device",
)
MAX_CARDS = 64
MAX_PYPROJECT_BYTES = 1 << 20


class SetupError(ValueError):
    """The guard cannot work with what it was given. The message names the cause."""


def unknown(what: str, word: object, valid: Iterable[str]) -> SetupError:
    from difflib import get_close_matches

    names = list(valid)
    by_lower = {name.lower(): name for name in names}
    nearest = by_lower[get_close_matches(str(word).lower(), by_lower, 1, 0)[0]]
    choices = f" (valid: {', '.join(names)})" if len(names) <= len(RULES) else ""
    return SetupError(f"unknown {what} {word!r}; did you mean {nearest!r}?{choices}")


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise SetupError(f"expected text, not {value!r}")
    return value.strip()


def _choice(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise unknown("value", value, choices)
        return word

    return parse


def is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _until(value: object) -> str:
    module, colon, function = _text(value).partition(":")
    if colon and is_dotted_name(module) and is_dotted_name(function):
        return f"{module}:{function}"
    if str(value).strip().lower() in ("imports", "ready"):
        return module.lower()
    raise unknown("value", value, ("imports", "ready", "pkg.module:Class.method"))


def _path(value: object) -> str:
    return os.path.expanduser(_text(os.fspath(value) if isinstance(value, os.PathLike) else value))


def _card_count(value: object) -> int:
    if str(value).strip().isdecimal() and int(str(value)) <= MAX_CARDS:
        return int(str(value))
    raise SetupError(f"expected a number of cards from 0 to {MAX_CARDS}, not {value!r}")


def _capabilities(value: object) -> str:
    words = value if isinstance(value, list) else str(value).split(",")
    pairs = [str(word).strip().split(".") for word in words]
    if pairs and all(len(p) == 2 and all(n.isdecimal() and len(n) < 3 for n in p) for p in pairs):
        return ",".join(f"{int(major)}.{int(minor)}" for major, minor in pairs)
    raise SetupError(f"expected a compute capability such as 8.6, not {value!r}")


def _allow(value: object) -> dict[str, str]:
    from cuda_init_guard._allow import parse_entries

    return parse_entries(value)


# Name -> its parser, its placeholder in help, its help.
OPTIONS: dict[str, tuple[Callable[[object], Any], str, str]] = {
    "mode": (_choice(*MODES), "MODE", "warn, raise or fail"),
    "until": (_until, "WHEN", "when early ends: imports, ready or pkg.module:Class.method"),
    "fail-on": (_choice("warning", "error"), "LEVEL", "lowest level that fails: warning or error"),
    "allow": (_allow, "PATTERN", "accept [RULE:]MODULE[:FUNCTION]; globs; repeatable"),
    "baseline": (_path, "FILE", "a file of accepted findings"),
    "format": (_choice(*FORMATS), "FORMAT", "text, json, sarif or github"),
    "output": (_path, "FILE", "write the report to this file"),
    "journal": (_path, "DIR", "keep each process's records in this folder"),
    "simulate-gpus": (_card_count, "N", "make the program see N stand-in GPUs"),
    "simulate-capability": (_capabilities, "X.Y", "their compute capability (default: 9.0)"),
}


def variable(name: str) -> str:
    return f"{SWITCH}_{name.upper().replace('-', '_')}"


class Settings:
    """The defaults are class attributes; `given` holds what somebody chose."""

    mode = "warn"
    until = "imports"
    fail_on = "warning"
    allow: Mapping[str, str] = {}  # Pattern -> reason.
    baseline = ""
    format = "text"
    output = ""
    journal = ""
    simulate_gpus = 0
    simulate_capability = "9.0"

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        vars(self).update({name.replace("-", "_"): value for name, value in given.items()})

    def changed(self, **changes: Any) -> Settings:
        """A copy with these values; None restores a default."""
        given = self.given | {name.replace("_", "-"): value for name, value in changes.items()}
        return Settings({name: value for name, value in given.items() if value is not None})

    @property
    def cards(self) -> str:
        """The capability of each simulated card, in the form that the simulator reads."""
        return ",".join((self.simulate_capability.split(",") * MAX_CARDS)[: self.simulate_gpus])

    def variables(self) -> dict[str, str]:
        """The environment that arms a child process with these settings."""
        return {SWITCH: self.mode} | {
            variable(name): ",".join(value) if name == "allow" else str(value)
            for name, value in self.given.items()
            if name != "mode"
        }


def parse(values: Mapping[str, Any], where: Callable[[str], str], base: str = "") -> dict[str, Any]:
    """Checks `values`. `where` names a key's place for errors; paths start from `base`."""
    parsed: dict[str, Any] = {}
    for key, value in values.items():
        name = key.strip().lower().replace("_", "-")
        try:
            if name not in OPTIONS:
                raise unknown("setting", key, OPTIONS)
            if name in parsed:
                raise SetupError(f"{name} is given twice")
            if value is not None:
                parser = OPTIONS[name][0]
                result = parser(value)
                is_path = parser is _path
                parsed[name] = os.path.abspath(os.path.join(base, result)) if is_path else result
        except SetupError as error:
            raise SetupError(f"{where(key)}: {error}") from None
    return parsed


def switch_mode(word: str, where: str) -> str | None:
    """The mode that a value of the switch stands for, or None for off."""
    clean = word.strip().lower()
    if clean not in MODES + ON_WORDS + OFF_WORDS:
        raise SetupError(f"{where}: {unknown('mode', word, (*MODES, 'on', 'off'))}")
    return clean if clean in MODES else "warn" if clean in ON_WORDS else None


def _from_environment() -> dict[str, Any]:
    names = {variable(name): name for name in OPTIONS}
    values = {}
    for key in os.environ:
        if key.startswith(SWITCH + "_"):
            if key not in names:
                raise unknown("variable", key, names)
            values[names[key]] = os.environ[key].strip() or None
    word = os.environ.get(SWITCH, "")
    if word.strip().lower() in MODES or not values.get("mode"):
        values["mode"] = switch_mode(word, SWITCH)
    return parse(values, variable)


def _from_file() -> dict[str, Any]:
    """The nearest [tool.cuda-init-guard]. A TOML parser is loaded only where one seems to be."""
    try:
        folder, below = os.getcwd(), ""
    except FileNotFoundError:
        return {}
    while folder != below:
        path = os.path.join(folder, "pyproject.toml")
        if os.path.isfile(path):
            data = read_limited(path, MAX_PYPROJECT_BYTES)
            bare = data.translate(None, b" \t\"'\0-_").lower()
            if b"tool.cudainitguard" in bare or (b"[tool]" in bare and b"cudainitguard" in bare):
                from cuda_init_guard._pyproject import read_table

                if (table := read_table(path, data)) is not None:
                    return table
        folder, below = os.path.dirname(folder), folder
    return {}


def read_limited(path: str, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(min(limit, os.fstat(file.fileno()).st_size or limit) + 1)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    if len(data) > limit:
        raise SetupError(f"{path}: the file is larger than the limit of {limit >> 20} MiB")
    return data


def load(arguments: Mapping[str, Any], *, not_from_file: Collection[str] = ()) -> Settings:
    """`arguments`, already parsed, win over the environment, which wins over the file."""
    stored = _from_file() if OPTIONS.keys() - not_from_file else {}
    usable = {name: value for name, value in stored.items() if name not in not_from_file}
    return Settings(usable | _from_environment() | dict(arguments))
