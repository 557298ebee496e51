"""The guard's own words, on standard error."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def say(text: str) -> None:
    """Writes to the real standard error, which a library's redirection does not silence."""
    stream = error_stream()
    try:
        stream.write(text)
        stream.flush()
    except (AttributeError, OSError, ValueError):
        pass  # There is no standard error; the journal still has the finding.


def error_stream() -> "Any":
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return sys.stderr if in_notebook else sys.__stderr__
