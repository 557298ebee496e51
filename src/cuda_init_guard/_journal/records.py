"""Findings as the journal stores them. docs/clusters.md describes the format."""

from typing import Any

from cuda_init_guard._model.finding import IN_CODE, Finding, Site
from cuda_init_guard._model.touch import Change
from cuda_init_guard._rules import RULES
from cuda_init_guard._rules.hazard import when_from_words, when_in_words

_PLAIN = ("rule", "level", "call", "effects", "first", "changes", "torch")
_SITES = ("culprit", "entry", "trigger", "use")
_SITE_LISTS = ("chain", "stack", "trigger_stack")


def encode(finding: Finding) -> dict[str, Any]:
    """What the process saw. Policy is left out: the reader applies its own."""
    record = {name: getattr(finding, name) for name in (*_PLAIN, *_SITES, *_SITE_LISTS)}
    reason = finding.reason if finding.accepted_by == IN_CODE else None
    return record | {"detail": finding.detail or when_in_words(finding.when), "reason": reason}


def decode(record: dict[str, Any]) -> Finding:
    if record["rule"] not in RULES or record["level"] not in ("error", "warning"):
        raise ValueError("unknown rule or level")
    reason, detail, early = record["reason"], str(record["detail"]), RULES[record["rule"]].is_hazard
    finding = Finding(
        rule=record["rule"],
        level=record["level"],
        call=str(record["call"]),
        effects=[str(effect) for effect in record["effects"]],
        first=bool(record["first"]),
        culprit=_site(record["culprit"]),
        changes=[Change(str(name), old, new) for name, old, new in record["changes"]],
        when=when_from_words(detail) if early else None,
        detail="" if early else detail,
        torch=record["torch"] and str(record["torch"]),
        accepted_by=None if reason is None else IN_CODE,
        reason=reason and str(reason),
    )
    for name in _SITES:
        setattr(finding, name, _site(record[name]) if record[name] else None)
    for name in _SITE_LISTS:
        setattr(finding, name, [_site(site) for site in record[name]])
    return finding


def _site(record: list[Any]) -> Site:
    file, line, function, module, distribution, version, *rest = record
    named = [None if text is None else str(text) for text in (distribution, version)]
    place = str(file), int(line), str(function), str(module)
    return Site(*place, named[0], named[1], *map(str, rest[:3]))
