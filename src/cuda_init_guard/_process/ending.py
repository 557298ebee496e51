"""The verdict of a process that was armed by the environment or by `install()`."""

import os

from cuda_init_guard import _report
from cuda_init_guard._base import SetupError
from cuda_init_guard._journal.reader import Reader
from cuda_init_guard._model.report import Report
from cuda_init_guard._policy.verdict import judge
from cuda_init_guard._process.session import Session
from cuda_init_guard._report import text
from cuda_init_guard._system.machine import host
from cuda_init_guard._system.streams import error_stream, say
from cuda_init_guard._watch import exit_status


def conclude(session: Session) -> None:
    status = int(bool(session.guard and session.guard.recorder.raised))
    if session.run.started_here:
        try:
            status = _report_run(session) or status
        except SetupError as error:
            say(f"cuda-init-guard: {error}\n")
            status = 2
        session.run.clean_up()
    if status and session.settings.mode != "warn":
        exit_status.force(status)


def session_report(session: Session) -> Report:
    """What this process and its children have found."""
    if session.guard:
        session.guard.recorder.flush(always=True)
    journal, reader = session.journal, Reader()
    journal.start()
    reader.read_run(session.run.name, session.settings.journal, session.run.scratch)
    if journal.failure:
        reader.gap(journal.failure)
        reader.read_records(journal.unwritten, host(), os.getpid())
    return reader.report()


def _report_run(session: Session) -> int:
    settings = session.settings
    report = judge(session_report(session), settings)
    if closing := text.closing(report, text.Style.of(error_stream())):
        say(closing)
    if settings.output or settings.format != "text":
        say(_report.publish(report, settings))  # Standard output is the program's.
    return report.status
