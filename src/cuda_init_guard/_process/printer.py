"""Prints findings as they happen."""

import os
from zlib import crc32

from cuda_init_guard._model.finding import Finding
from cuda_init_guard._report import text
from cuda_init_guard._run import BRIEF, Run
from cuda_init_guard._system.streams import error_stream, say


def announce(finding: Finding, run: Run) -> None:
    if _is_first_to_print(finding, run):
        render = text.brief if run.printing == BRIEF else text.block
        say(f"cuda-init-guard: {render(finding, text.Style.of(error_stream()))}\n")


def _is_first_to_print(finding: Finding, run: Run) -> bool:
    """Ranks that share a standard error print a finding once between them."""
    try:
        stream = os.fstat(2)
        what = finding.rule, finding.level, finding.culprit.file, finding.culprit.line
        name = f"{stream.st_dev}.{stream.st_ino}.{crc32(ascii(what).encode())}.printed"
        os.mkdir(os.path.join(run.make_scratch(), name), 0o700)
    except FileExistsError:
        return False
    except OSError:
        pass
    return True
