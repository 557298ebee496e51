"""One finding for each rule and culprit line, across calls, processes and hosts."""

import hashlib
from collections import Counter
from dataclasses import replace

from cuda_init_guard._model import Finding, Process
from cuda_init_guard._rules import combined


class Merger:
    def __init__(self) -> None:
        self._merged: dict[tuple[object, ...], tuple[Finding, set[Process]]] = {}
        self._files: dict[tuple[object, ...], list[str]] = {}

    def add(self, finding: Finding, process: Process, count: int) -> None:
        key = self._key(finding, process.host)
        if key not in self._merged:
            self._merged[key] = replace(finding, count=count), {process}
            return
        known, processes = self._merged[key]
        processes.add(process)
        if _weight(finding) > _weight(known):
            known, finding = replace(finding, count=known.count), known
            self._merged[key] = known, processes
        known.count += count
        known.first |= finding.first
        if known.effects != finding.effects:
            known.effects = combined(known.effects, finding.effects)

    def _key(self, finding: Finding, host: str) -> tuple[object, ...]:
        """Hosts may keep one file under different paths; on one host, two paths are two files."""
        site = finding.culprit
        rule = "early-init" if finding.rule == "early-device-count" else finding.rule
        line = (rule, site.owner, site.line, site.source)
        files = self._files.setdefault((host, *line), [])
        if site.file not in files:
            files.append(site.file)
        return *line, files.index(site.file)

    def findings(self) -> list[Finding]:
        findings = []
        for finding, processes in self._merged.values():
            finding.processes = sorted(processes, key=lambda process: (process.host, process.pid))
            findings.append(finding)
        twins: Counter[tuple[str, ...]] = Counter()
        for finding in sorted(findings, key=lambda f: (f.culprit.path, f.culprit.line)):
            identity = finding.rule, finding.culprit.owner, finding.culprit.function, finding.call
            twins[identity] += 1
            text = ascii((*identity, twins[identity]))
            finding.fingerprint = hashlib.sha256(text.encode()).hexdigest()[:16]
        return findings


def _weight(finding: Finding) -> tuple[bool, ...]:
    """Which of two sightings speaks for a line. An accepted one never hides the other."""
    return (
        finding.accepted_by != "allowed()",
        finding.rule != "early-device-count",
        finding.level == "error",
        finding.entry is not None,
    )
