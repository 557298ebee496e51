"""The guard's own words, on standard error."""

import os
import sys

from cuda_init_guard._system.interruptions import pass_on_interruption

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def say(text: str) -> None:
    """Writes to the real standard error, which a library's redirection does not silence."""
    stream = error_stream()
    try:
        if type(stream).__module__ != "_io":
            stream.write(text)
            stream.flush()
            return
        # Past the stream's buffer: text that is stuck there turns the exit status into 120.
        data, descriptor = text.encode(stream.encoding, "backslashreplace"), stream.fileno()
        while data:
            data = data[os.write(descriptor, data) :]
    except (AttributeError, OSError, ValueError) as error:
        pass_on_interruption(error)  # Else there is no standard error; the journal has the finding.


def error_stream() -> "Any":
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return sys.stderr if in_notebook else sys.__stderr__
