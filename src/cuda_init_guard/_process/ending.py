"""The verdict of a process that was armed by the environment or by `install()`."""

import os

from cuda_init_guard import _report
from cuda_init_guard._audit.gather import gather
from cuda_init_guard._audit.reader import Reader
from cuda_init_guard._base import SetupError
from cuda_init_guard._model.report import Report
from cuda_init_guard._policy.verdict import judge
from cuda_init_guard._process.session import Session
from cuda_init_guard._report import text
from cuda_init_guard._system.machine import host
from cuda_init_guard._system.streams import error_stream, say


def conclude(session: Session) -> int:
    """Reports on the run whose top process this is, and returns its status."""
    try:
        return _report_run(session)
    except Exception as error:
        say(f"cuda-init-guard: {error if isinstance(error, SetupError) else repr(error)}\n")
        return 2
    finally:
        session.run.clean_up()


def session_report(session: Session) -> Report:
    """What this process and its children have found."""
    run, journal = session.run, session.journal
    if session.guard:
        session.guard.recorder.flush(always=True)
    journal.start()

    def add_own(reader: Reader) -> None:
        for path in journal.paths:  # It may bear the name of the run around this one.
            reader.read_file(path)
        reader.vouch_for(os.getpid())
        if journal.failure:
            reader.gap(journal.failure)
            reader.read_unwritten(journal.unwritten, host(), os.getpid())

    if run.started_here and session.keeps_evidence:
        return gather(run, session.settings.journal, add_own).report()
    reader = Reader(audits=False)  # Either nobody asks for evidence, or the top process will.
    reader.read_run(run, session.settings.journal)
    add_own(reader)
    return reader.report()


def _report_run(session: Session) -> int:
    settings = session.settings
    report = judge(session_report(session), settings)
    if closing := text.closing(report, text.Style.of(error_stream())):
        say(closing)
    if settings.wants_report:
        say(_report.publish(report, settings))  # Standard output is the program's.
    return report.status
