"""Reads [tool.cuda-init-guard] from a pyproject.toml as people save it."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from cuda_init_guard._base import SetupError
from cuda_init_guard._settings.options import parse
from cuda_init_guard._system.files import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_table(path: str, data: bytes, keys: Sequence[str] = ()) -> dict[str, Any] | None:
    """With `keys`, no other key is looked at."""
    text = decode(path, data)
    try:
        tools = tomllib.loads(text).get("tool")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SetupError(f"{path}: not valid TOML: {error}") from None
    tables = [
        table
        for name, table in (tools.items() if isinstance(tools, dict) else ())
        if name.lower().replace("_", "-") == "cuda-init-guard"
    ]
    if not tables:
        return None
    if len(tables) > 1 or not isinstance(tables[0], dict):
        raise SetupError(f"{path}: [tool.cuda-init-guard] must be a single table")

    def where(key: str) -> str:
        header = re.search(r"(?im)^\s*\[.*cuda.init.guard", text)
        pattern = re.compile(rf"(?m)^[^#\n=]*(?<![\w-]){re.escape(key)}[\"']?\s*[=\]]")
        found = pattern.search(text, header.start() if header else 0)
        line = f":{text.count(chr(10), 0, found.start()) + 1}" if found else ""
        return f"{path}{line}: [tool.cuda-init-guard] {key}"

    table = {k: v for k, v in tables[0].items() if not keys or k.strip().lower() in keys}
    return parse(table, where, os.path.dirname(path))
