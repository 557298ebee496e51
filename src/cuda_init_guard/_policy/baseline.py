"""The baseline: a sorted JSON file with one entry for each accepted line."""

import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from cuda_init_guard._base import SetupError, unknown
from cuda_init_guard._model.finding import Finding
from cuda_init_guard._rules import RULES
from cuda_init_guard._settings.sources import read_limited
from cuda_init_guard._system import files

VERSION = 1
MAX_BYTES = 8 << 20
_KEYS = ("version", "findings")


class Entry(NamedTuple):
    """Matched by the first three fields. The next two only choose among a function's lines."""

    rule: str
    module: str
    function: str
    call: str = ""
    source: str = ""
    reason: str = ""

    @classmethod
    def of(cls, finding: Finding) -> "Entry":
        site = finding.culprit
        return cls(finding.rule, site.owner, site.function, finding.call, site.source)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.rule, self.module, self.function

    def __str__(self) -> str:
        return ":".join(self.key)


def read(path: str) -> list[Entry]:
    if not os.path.lexists(path):
        raise SetupError(f"{path}: there is no such baseline; --update-baseline writes it")
    try:
        document = json.loads(files.decode(path, read_limited(path, MAX_BYTES)))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise SetupError(f"{path}: not valid JSON at {place}: {error.msg}") from None
    except RecursionError:
        raise SetupError(f"{path}: not a baseline: it is nested too deeply") from None
    place = "top level"
    try:
        version = document.get("version") if isinstance(document, dict) else None
        if str(version).isdecimal() and int(str(version)) > VERSION:
            raise SetupError(
                f"baseline version {version} is newer than this release reads ({VERSION}); "
                "upgrade cuda-init-guard"
            )
        _check_keys(document, _KEYS, required=2)
        if str(version) not in ("1", "1.0") or not isinstance(document["findings"], list):
            raise SetupError(f'expected "version": {VERSION} and a list of "findings"')
        entries = []
        for index, fields in enumerate(document["findings"]):
            place = f"findings[{index}]"
            entries.append(_entry(fields))
    except SetupError as error:
        raise SetupError(f"{path}: {place}: {error}") from None
    return entries


def _entry(fields: Any) -> Entry:
    _check_keys(fields, Entry._fields, required=3)
    for key, value in fields.items():
        if not isinstance(value, str) and (value is not None or key in Entry._fields[:3]):
            raise SetupError(f"{key} must be text, not {value!r}")
    entry = Entry(**{key: value.strip() for key, value in fields.items() if value is not None})
    if entry.rule not in RULES:
        raise unknown("rule", entry.rule, RULES)
    return entry


def _check_keys(fields: Any, known: tuple[str, ...], required: int) -> None:
    if not isinstance(fields, dict):
        raise SetupError(f"expected an object with {', '.join(known[:required])}")
    for key in fields:
        if key not in known:
            raise unknown("key", key, known)
    if missing := [key for key in known[:required] if key not in fields]:
        raise SetupError(f"{missing[0]!r} is missing")


def write(path: str, entries: Iterable[Entry]) -> None:
    ordered = sorted(entries, key=lambda entry: (entry.module, entry.function, entry))
    rows = [
        {key: value for key, value in entry._asdict().items() if value or key in Entry._fields[:3]}
        for entry in ordered
    ]
    files.write(path, json.dumps({"version": VERSION, "findings": rows}, indent=2) + "\n")
