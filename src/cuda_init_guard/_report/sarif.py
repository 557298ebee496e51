"""SARIF 2.1.0, for code scanning."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cuda_init_guard._base import __version__
from cuda_init_guard._model.finding import IN_CODE, Finding, Site
from cuda_init_guard._model.report import Report
from cuda_init_guard._report import repository, text
from cuda_init_guard._rules import RULES

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
# In a SARIF message, brackets make a link and braces a placeholder.
_LITERAL = str.maketrans({"[": "\\[", "]": "\\]", "\\": "\\\\", "{": "{{", "}": "}}"})


def render(report: Report) -> str:
    rules = [
        {"id": rule.name, "shortDescription": {"text": rule.summary}} for rule in RULES.values()
    ]
    remarks = [("error", gap) for gap in report.gaps] + [("note", note) for note in report.notes]
    remarks += [("note", f"No longer matches: {entry}") for entry in report.unused]
    notifications = [{"level": level, "message": _message(words)} for level, words in remarks]
    run = {
        "tool": {"driver": {"name": "cuda-init-guard", "version": __version__, "rules": rules}},
        "originalUriBaseIds": {"SRCROOT": {"uri": repository.root().as_uri().rstrip("/") + "/"}},
        "invocations": [
            {"executionSuccessful": not report.gaps, "toolExecutionNotifications": notifications}
        ],
        "results": [_result(finding) for finding in report.findings],
        "properties": {"conditions": report.conditions},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _message(words: str) -> dict[str, str]:
    return {"text": words.translate(_LITERAL)}


def _location(site: Site) -> dict[str, Any]:
    if path := repository.relative(site):
        artifact = {"uri": quote(os.fsencode(path)), "uriBaseId": "SRCROOT"}
    elif os.path.isabs(site.file):
        artifact = {"uri": Path(site.file).as_uri()}
    else:
        artifact = {"uri": quote(os.fsencode(site.file))}
    region = {"region": {"startLine": site.line}} if site.line > 0 else {}
    return {
        "physicalLocation": {"artifactLocation": artifact, **region},
        "message": _message(text.printable(site.source or site.location)),
    }


def _result(finding: Finding) -> dict[str, Any]:
    steps = [site for site in (*finding.chain, finding.trigger, finding.use) if site]
    flow = {"locations": [{"location": _location(site)} for site in steps or [finding.culprit]]}
    suppression = {"kind": "inSource" if finding.accepted_by == IN_CODE else "external"}
    if finding.reason:
        suppression["justification"] = finding.reason
    return {
        "ruleId": finding.rule,
        "ruleIndex": list(RULES).index(finding.rule),
        "level": finding.level,
        "message": _message(repository.message(finding)),
        "locations": [_location(repository.anchor(finding))],
        "codeFlows": [{"threadFlows": [flow]}],
        "partialFingerprints": {"cudaInitGuard/v1": finding.fingerprint},
        "suppressions": [suppression] if finding.allowed else [],
    }
