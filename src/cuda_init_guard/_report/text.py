"""The report for people."""

import os
from collections.abc import Collection

from cuda_init_guard._model.finding import Finding, Site
from cuda_init_guard._model.report import Report
from cuda_init_guard._report import advice, groups, ranks, tree, words
from cuda_init_guard._report.groups import Group
from cuda_init_guard._report.style import PLAIN, Style, printable
from cuda_init_guard._report.words import summary
from cuda_init_guard._rules import rule_of

__all__ = ["PLAIN", "Style", "block", "brief", "closing", "printable", "render", "summary"]

_MOST_BLOCKS = 8  # Any further line to change gets one row.
_SHORT_SOURCE = 40


def render(report: Report, style: Style) -> str:
    shown = report.findings if style.verbose else words.to_act_on(report)
    found = groups.by_line(shown, groups.chains_of(report))
    whole = len(found) if style.verbose or len(found) <= _MOST_BLOCKS + 1 else _MOST_BLOCKS
    firsts, said = groups.first_to_freeze(report.findings), set[str]()
    remedies = [f"  {remedy.result:<10} {remedy.action}" for remedy in report.remedies]
    reproducer = [f"  {line}" for line in report.reproducer.split("\n") if report.reproducer]
    parts = [
        _limits(report, style),
        *(_block(group, firsts, said, style) for group in found[:whole]),
        _rows(found[whole:], style),
        _ranks(report, style),
        _section("Remedies tried:", remedies, style),
        [*_remarks(report, style), _summary_line(report, style)],
        _section("Reproducer for a bug report:", reproducer, style),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def closing(report: Report, style: Style) -> str:
    """The last words of a program whose findings were printed as they happened."""
    findings = words.to_act_on(report)
    if not (report.never_ran or report.gaps or findings):
        return ""
    elsewhere = [f for f in findings if all(p.pid != os.getpid() for p in f.processes)]
    lines = [
        *_limits(report, style),
        *(f"in a child process: {brief(finding, style)}" for finding in elsewhere),
        *_remarks(report, style),
        f"cuda-init-guard: {_summary_line(report, style)}\n",
    ]
    return "\n".join(lines)


def brief(finding: Finding, style: Style = PLAIN) -> str:
    trigger = f", then {finding.trigger.location}" if finding.trigger else ""
    sites = f"{finding.call} at {finding.culprit.location}{trigger}"
    return style.line(f"{_title(finding)} ({sites})", finding.level)


def block(finding: Finding, style: Style) -> str:
    """One finding, as it is printed when it happens."""
    group = groups.alone(finding)
    rows = tree.draw(group, groups.first_to_freeze([finding]), style)
    title = style.line(_title(finding), finding.level)
    return "\n".join([title, f"  {rows[0]}", *rows[1:], *_fields(group, set(), style)])


def _block(group: Group, firsts: Collection[object], said: set[str], style: Style) -> list[str]:
    head, *rows = tree.draw(group, firsts, style)
    title = style.line(f"  {_title(group.gravest)}", group.gravest.level)
    return [head, title, *rows, *_fields(group, said, style)]


def _title(finding: Finding) -> str:
    accepted = f" (accepted by {finding.accepted_by})" if finding.allowed else ""
    return f"{finding.level} {finding.rule}: {advice.headline(finding)}{accepted}"


def _fields(group: Group, said: set[str], style: Style) -> list[str]:
    """`said` holds the harms that the report has explained already."""
    finding, findings = group.gravest, group.findings
    rule, harm = rule_of(finding.rule), advice.harm(finding)
    lines = _site(rule.trigger_label, finding.trigger, finding.trigger_stack, style)
    lines += _site(rule.use_label, finding.use, finding.use_stack, style)
    is_itself = {module for f in findings for module in f.modules} == {group.line.module}
    fields = {
        "Change:": advice.changes(finding),
        "From:": " -> ".join(site.location for site in tree.outer_hops(group)),
        "Seen:": "" if is_itself else words.seen(findings),
        "Harm:": "" if harm in said else harm,
        "Shield:": advice.unshielded(*findings),
        "Fix:": advice.fix(*findings),
        "Accept:": "" if finding.allowed else advice.accept(*findings),
        "Reason:": finding.reason or "",
    }
    said.add(harm)
    for label, text in fields.items():
        lines += style.wrapped(f"  {label:<8}", text)
    return lines + [line for f in findings if style.verbose for line in _stacks(f, style)]


def _site(label: str, site: Site | None, stack: list[Site], style: Style) -> list[str]:
    inner = advice.below(site, stack)
    rows = [f"  {label + ':':<8}{tree.row(site)}"] if site else []
    rows += [f"  {'':<8}{style.twigs[0]}{inner.location}"] if inner else []
    return [style.line(row) for row in rows]


def _stacks(finding: Finding, style: Style) -> list[str]:
    stacks = {"Stack:": finding.stack, "Trigger's stack:": finding.trigger_stack}
    return [
        style.line(row, "dim")
        for label, stack in stacks.items()
        for row in [f"  {label}", *(f"    {s.file}:{s.line} in {s.function}" for s in stack)]
        if stack
    ]


def _rows(found: list[Group], style: Style) -> list[str]:
    rows = []
    for group in found:
        finding, count = group.gravest, len(group.findings)
        many = f", {words.counted(count, 'touch', 'es')}" if count > 1 else ""
        then = f", then {finding.trigger.location}" if finding.trigger else ""
        row = tree.row(group.line, _SHORT_SOURCE)
        rows.append(f"  {row:<70}  {finding.level} {finding.rule}{many}{then}")
    return _section(f"{len(rows)} more to change (--verbose shows each in full):", rows, style)


def _ranks(report: Report, style: Style) -> list[str]:
    table = ranks.table(report)
    width = max((len(row[0]) for row in table), default=0)
    rows = [f"  {name:<{width}}{''.join(f'{c:>3}' for c in cells)}" for name, *cells in table]
    return _section("Contexts:", [row.rstrip() for row in rows], style)


def _section(heading: str, rows: list[str], style: Style) -> list[str]:
    return [style.line(line) for line in (heading, *rows) if rows]


def _limits(report: Report, style: Style) -> list[str]:
    return [line for limit in words.limits(report) for line in _gap(limit, style)]


def _gap(gap: str, style: Style) -> list[str]:
    first, *output = gap.split("\n")
    return [style.line(first, "error"), *(style.line(f"  | {line}") for line in output)]


def _remarks(report: Report, style: Style) -> list[str]:
    lines = [
        line for gap in words.other_gaps(report) for line in _gap(f"not checked: {gap}", style)
    ]
    lines += map(style.line, words.tallies(report))
    lines += [style.line(f"no longer matches: {entry}") for entry in report.unused]
    for note in report.notes:
        lines += style.wrapped("note: ", note, "dim")
    return lines


def _summary_line(report: Report, style: Style) -> str:
    return style.line(summary(report), "error" if report.status or report.cut_short else "good")
