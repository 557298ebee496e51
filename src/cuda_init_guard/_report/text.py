"""The report for people."""

import os
import textwrap
from typing import Any, NamedTuple

from cuda_init_guard._model.finding import Finding, Site
from cuda_init_guard._model.report import Report
from cuda_init_guard._report import advice
from cuda_init_guard._rules import rule_of
from cuda_init_guard._system.frames import TORCH

_WIDTH, _LABEL_COLUMN, _MOST_PROCESSES = 100, 66, 16
_COLOURS = {"error": "1;31", "warning": "1;33", "good": "1;32", "culprit": "1", "dim": "2"}
_GPUS = {
    "real": "real GPUs",
    "simulated": "simulated GPUs",
    "none": "no GPU here, so code behind a GPU check did not run",
}


class Style(NamedTuple):
    """What the place that the text goes to can show, and how much its reader wants."""

    colour: bool = False
    encoding: str = "utf-8"
    verbose: bool = False

    @classmethod
    def of(cls, stream: Any, *, verbose: bool = False) -> "Style":
        try:
            terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
        except (AttributeError, ValueError):
            terminal = False
        encoding = getattr(stream, "encoding", None) or "utf-8"
        # Python writes UTF-8 in the C locale, but the terminal behind it may not read it.
        if os.environ.get("LC_ALL") in ("C", "POSIX"):
            encoding = "ascii"
        return cls(terminal and not os.environ.get("NO_COLOR"), encoding, verbose)

    def line(self, text: str, colour: str = "") -> str:
        """Every line passes through here, so that text from users' code stays text."""
        text = printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)
        if text.lstrip().startswith("::"):  # GitHub Actions would obey such a line.
            text = text.replace("::", "\\::", 1)
        return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if colour and self.colour else text

    @property
    def branch(self) -> str:
        return "└─ " if self.encoding.lower().startswith("utf") else "`- "


PLAIN = Style()


def printable(text: str) -> str:
    """Control characters become escapes, and so does the older form of workflow command."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text.replace("##[", "#\\#[")


def render(report: Report, style: Style) -> str:
    shown = [finding for finding in report.findings if style.verbose or not finding.allowed]
    parts = [block(finding, style) for finding in shown]
    if report.remedies:
        rows = [f"  {remedy.result:<10} {remedy.action}" for remedy in report.remedies]
        parts.append("\n".join(map(style.line, ["Remedies tried:", *rows])))
    ending = [*_remarks(report, style), _summary_line(report, style)]
    parts.append("\n".join(ending))
    if report.reproducer:
        rows = [f"  {line}" for line in report.reproducer.split("\n")]
        parts.append("\n".join(map(style.line, ["Reproducer for a bug report:", *rows])))
    return "\n\n".join(parts) + "\n"


def closing(report: Report, style: Style) -> str:
    """The last words of a program whose findings were printed as they happened."""
    if not (report.never_ran or report.gaps or any(not f.allowed for f in report.findings)):
        return ""
    lines = [*_remarks(report, style), _summary_line(report, style)]
    elsewhere = [f for f in report.findings if all(p.pid != os.getpid() for p in f.processes)]
    lines[:0] = [f"in a child process: {brief(f, style)}" for f in elsewhere if not f.allowed]
    return "\n".join([*lines[:-1], f"cuda-init-guard: {lines[-1]}\n"])


def brief(finding: Finding, style: Style = PLAIN) -> str:
    trigger = f", then {finding.trigger.location}" if finding.trigger else ""
    sites = f"{finding.call} at {finding.culprit.location}{trigger}"
    return style.line(f"{_title(finding)} ({sites})", finding.level)


def block(finding: Finding, style: Style) -> str:
    lines = [style.line(_title(finding), finding.level), *_tree(finding, style)]
    rule = rule_of(finding.rule)
    sites = (f"{rule.trigger_label}:", finding.trigger), (f"{rule.use_label}:", finding.use)
    lines += [style.line(f"  {label:<8}{_row(site)}") for label, site in sites if site]
    fields = {
        "Change:": advice.changes(finding),
        "Seen:": _processes(finding),
        "Harm:": advice.harm(finding),
        "Fix:": advice.fix(finding),
        "Accept:": "" if finding.allowed else advice.accept(finding),
        "Reason:": finding.reason or "",
    }
    for label, text in fields.items():
        lines += _wrapped(f"  {label:<8}", text, style)
    if style.verbose:
        for label, stack in (
            ("Stack:", finding.stack),
            ("Trigger's stack:", finding.trigger_stack),
        ):
            rows = [f"    {site.file}:{site.line} in {site.function}" for site in stack]
            lines += [style.line(row, "dim") for row in [f"  {label}", *rows] if stack]
    return "\n".join(lines)


def _title(finding: Finding) -> str:
    accepted = f" (accepted by {finding.accepted_by})" if finding.allowed else ""
    return f"{finding.level} {finding.rule}: {advice.headline(finding)}{accepted}"


def _row(site: Site) -> str:
    source = site.source if len(site.source) <= _WIDTH else site.source[: _WIDTH - 3] + "..."
    return f"{site.location}  {source if site.line else '(`check` names the line)'}".rstrip()


def _tree(finding: Finding, style: Style) -> list[str]:
    lines = []
    for depth, site in enumerate(finding.chain):
        is_culprit = site.is_at(finding.culprit)
        is_entry = site.is_at(finding.entry)
        labels = ["your line"] if is_entry and not site.distribution else []
        if is_culprit and site.distribution:
            labels.append(f"{site.distribution} {site.version}")
        if is_culprit and finding.first and rule_of(finding.rule).is_hazard:
            labels.append("first touch")
        told = is_culprit or is_entry or site.origin == TORCH or depth == 0
        indent = "   " * (depth - 1) + style.branch if depth else ""
        row = f"  {indent}{_row(site) if told else site.location}"
        if labels:
            row = f"{row:<{_LABEL_COLUMN}} <- {', '.join(labels)}"
        lines.append(style.line(row, "culprit" if is_culprit else ""))
    name = finding.call.rpartition(".")[2]
    if finding.effects and finding.chain and name not in finding.chain[-1].source:
        indent = "   " * (len(finding.chain) - 1) + style.branch
        lines.append(style.line(f"  {indent}{finding.call}()"))
    return lines


def _wrapped(label: str, text: str, style: Style, colour: str = "") -> list[str]:
    """Quoted error messages stay on one line, so that a search finds them."""
    pieces = printable(text).split('"')
    pieces[1::2] = [quoted.replace(" ", "\0") for quoted in pieces[1::2]]
    lines = textwrap.wrap(
        '"'.join(pieces),
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [style.line(line.replace("\0", " "), colour) for line in lines]


def _processes(finding: Finding) -> str:
    processes = finding.processes
    if len(processes) < 2 and all(process.rank is None for process in processes):
        return ""
    columns = {
        "hosts": sorted({process.host for process in processes}),
        "ranks": _spans({process.rank for process in processes if process.rank is not None}),
        "pids": _spans({process.pid for process in processes}),
    }
    listed = [
        f"{name} {', '.join(items[:_MOST_PROCESSES])}{', ...' * (len(items) > _MOST_PROCESSES)}"
        for name, items in columns.items()
        if items
    ]
    return "; ".join([_counted(len(processes), "process", "es"), *listed])


def _spans(numbers: set[int]) -> list[str]:
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    return [f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True)]


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"


def _remarks(report: Report, style: Style) -> list[str]:
    lines = []
    for gap in report.gaps:
        first, *output = gap.split("\n")
        lines.append(style.line(f"not checked: {first}", "error"))
        lines += [style.line(f"  | {line}") for line in output]
    lines += [style.line(f"no longer matches: {entry}") for entry in report.unused]
    for note in report.notes:
        lines += _wrapped("note: ", note, style, "dim")
    return lines


def summary(report: Report) -> str:
    levels = [finding.level for finding in report.findings if not finding.allowed]
    counts = [_counted(levels.count(name), name) for name in ("error", "warning") if name in levels]
    if accepted := len(report.findings) - len(levels):
        counts.append(f"{accepted} accepted")
    if report.gaps:
        counts.append("could not check everything" if counts else "could not check")
    torch = report.conditions.get("torch")
    setting = f"torch {torch}" if torch else "torch was not imported"
    return f"{', '.join(counts) or 'no findings'} ({setting}; {_GPUS[report.conditions['gpus']]})"


def _summary_line(report: Report, style: Style) -> str:
    return style.line(summary(report), "error" if report.status else "good")
