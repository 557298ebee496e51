"""GitHub Actions: workflow commands that annotate the user's line, and a job summary."""

import re
from collections.abc import Mapping

from cuda_init_guard._model.report import Report
from cuda_init_guard._report import advice, repository, text

_DATA = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY = _DATA | str.maketrans({":": "%3A", ",": "%2C"})
# An underscore inside a word is not emphasis. The last three parts stop automatic links.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def render(report: Report) -> str:
    lines = []
    for finding in report.findings:
        if not finding.allowed:
            site = repository.anchor(finding)
            file = repository.relative(site)
            place = {"file": file, "line": file and site.line, "title": finding.rule}
            lines.append(_command(finding.level, repository.message(finding), place))
    remarks = [("error", gap) for gap in report.gaps]
    remarks += [("notice", remark) for remark in _remarks(report)]
    for level, remark in remarks:
        safe = "\n".join(map(text.printable, remark.split("\n")))
        lines.append(_command(level, safe, {"title": "cuda-init-guard"}))
    return "\n".join([*lines, f"cuda-init-guard: {text.printable(text.summary(report))}\n"])


def _command(level: str, message: str, properties: Mapping[str, object]) -> str:
    fields = ",".join(f"{name}={_property(value)}" for name, value in properties.items() if value)
    return f"::{level} {fields}::{message.translate(_DATA)}"


def _property(value: object) -> str:
    return text.printable(str(value).translate(_PROPERTY))


def _remarks(report: Report) -> list[str]:
    return [
        *report.notes,
        *(f"No longer matches: {entry}" for entry in report.unused),
        *(f"Tried ({remedy.result}): {remedy.action}" for remedy in report.remedies),
    ]


def _literal(words: str) -> str:
    return _MARKDOWN.sub(lambda match: f"&#{ord(match[0])};", text.printable(words))


def summary(report: Report) -> str:
    lines = ["### cuda-init-guard", "", _literal(text.summary(report)), ""]
    if findings := [finding for finding in report.findings if not finding.allowed]:
        lines += ["| Level | Rule | Your line | Culprit | Fix |", "|---|---|---|---|---|"]
    for finding in findings:
        site = repository.anchor(finding)
        yours = site._replace(path=repository.relative(site) or site.path).location
        cells = finding.level, finding.rule, yours, finding.culprit.location, advice.fix(finding)
        lines.append(f"| {' | '.join(map(_literal, cells))} |")
    remarks = [f"- Note: {_literal(remark)}" for remark in report.gaps + _remarks(report)]
    return "\n".join([*lines, "", *remarks, ""])
