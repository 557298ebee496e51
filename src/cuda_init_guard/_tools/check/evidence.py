"""Makes one report of the outcomes of a check."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from cuda_init_guard._audit.journal import SUFFIX, Writer
from cuda_init_guard._audit.reader import Reader
from cuda_init_guard._base import SetupError
from cuda_init_guard._model.finding import Finding
from cuda_init_guard._model.report import Report
from cuda_init_guard._rules import absorber_of
from cuda_init_guard._run import Run
from cuda_init_guard._settings import Settings
from cuda_init_guard._tools.check import optional
from cuda_init_guard._tools.check.jobs import Outcome

_NO_JOURNAL = "left no journal"


def _journals(outcomes: Iterable[Outcome]) -> list[str]:
    return list(dict.fromkeys(journal for outcome in outcomes for journal in outcome.journals))


def read_journals(journals: Iterable[str]) -> Report:
    # A job's result shows that it was watched to its end, and what it forks is no gap.
    reader = Reader(audits=False)
    for journal in filter(os.path.isdir, journals):
        reader.read_folder(journal)
    return reader.report()


def read(outcomes: Iterable[Outcome]) -> Report:
    return read_journals(_journals(outcomes))


def gather(outcomes: Sequence[Outcome], settings: Settings, unlisted: Sequence[str] = ()) -> Report:
    """`unlisted` holds the gaps of the search for modules."""
    report = read(outcomes)
    _attribute(report.findings, outcomes)
    failures: dict[str, list[Outcome]] = {}
    skipped: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        if optional.excuses(outcome, settings):
            skipped.setdefault(outcome.result.missing, []).append(outcome)
        elif outcome.failure:
            failures.setdefault(outcome.result.missing or outcome.failure, []).append(outcome)
        elif not all(os.path.isdir(path) and os.listdir(path) for path in outcome.journals):
            failures.setdefault(_NO_JOURNAL, []).append(outcome._replace(failure=_NO_JOURNAL))
    gaps = [*unlisted, *(f"{_named(failed)} {failed[0].failure}" for failed in failures.values())]
    report.gaps += gaps
    if failures:
        report.program_failed()
    report.skipped = [optional.sentence(*group) for group in skipped.items()]
    report.notes += _late_touches(outcomes, settings)
    report.unchecked = bool(report.gaps)
    if settings.journal:
        _keep(_journals(outcomes), gaps, report.skipped, settings.journal)
    return report


def _named(outcomes: Sequence[Outcome]) -> str:
    first = outcomes[0].job.statement.strip().replace("\n", "; ")[:80]
    return f"`{first}`" + (f" (and {len(outcomes) - 1} more)" if outcomes[1:] else "")


def _line(finding: Finding) -> tuple[str, str, int]:
    return absorber_of(finding.rule), finding.culprit.file, finding.culprit.line


def _attribute(findings: list[Finding], outcomes: Sequence[Outcome]) -> None:
    """Names each finding's modules, and counts a shared journal once for each of its imports."""
    by_line = {_line(finding): finding for finding in findings}
    sharers: dict[str, list[str]] = {}
    for outcome in outcomes if findings else ():
        for journal in outcome.journals:
            sharers.setdefault(journal, []).append(outcome.job.module)
    for journal, modules in sharers.items():
        for seen in read_journals([journal]).findings:
            if finding := by_line.get(_line(seen)):
                finding.count += seen.count * (len(modules) - 1)
                finding.modules = sorted({*finding.modules, *modules} - {""})


def _late_touches(outcomes: Sequence[Outcome], settings: Settings) -> list[str]:
    """Somebody who writes a touch in `-c` code expects a finding."""
    written = [o for o in outcomes if o.job.code and not o.job.expect_failure]
    uses = (read([outcome]).conditions.get("first_use") for outcome in written)
    return [
        f"{use} is in the code itself and in no import, so it is not early, and nor is anything "
        "after it. To count it, add --until ready."
        for use in dict.fromkeys(uses)
        if use and settings.until == "imports"
    ]


def _forks(journals: list[str]) -> Iterator[int]:
    """The children that imports forked. The check has ended those that still ran."""
    for path in (path for journal in journals for path in Path(journal).glob(f"*{SUFFIX}")):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            if (header := json.loads(file.readline())).get("forked"):
                yield header["pid"]


def _keep(journals: list[str], gaps: list[str], notes: list[str], folder: str) -> None:
    """`report` must learn from the folder alone what this check could not see."""
    try:
        for journal in filter(os.path.isdir, journals):
            shutil.copytree(journal, folder, dirs_exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot write the journal {folder}: {error}") from None
    forks = list(_forks(journals))
    if gaps or notes or forks:
        writer = Writer(Run.new(""), folder)
        for gap in gaps:
            writer.append(gap=gap)
        for note in notes:
            writer.append(note=note)
        for pid in forks:
            writer.append(stopped=pid)
        writer.end()
        if writer.failure:
            raise SetupError(writer.failure)
