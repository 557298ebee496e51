"""Where settings come from: arguments, the environment and pyproject.toml."""

import os

from cuda_init_guard._settings import ALLOW_FILE, MODES, SWITCH, Settings, switched_on, variable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

MAX_PYPROJECT_BYTES = 1 << 20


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
