"""The reading half of the journal: any number of files in, one report out."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

from cuda_init_guard._journal import records
from cuda_init_guard._journal.merge import Merger
from cuda_init_guard._journal.writer import MAX_RECORD_BYTES, SUFFIX, VERSION
from cuda_init_guard._model.finding import Finding, Process
from cuda_init_guard._model.report import Report

_GPUS = ("none", "simulated", "real")
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
_MOST_LISTED = 20

NO_GPU_NOTE = (
    "No GPU was visible, so code behind a GPU check did not run and no start of the driver could "
    "be seen outside torch's Python functions. --simulate-gpus N covers both."
)
_SIMULATION_NOTE = (
    "This torch is a CPU-only build, so its device queries were answered in Python, with lower "
    "fidelity: what its C++ code or a CUDA-only package would do was not seen."
)


class _RefusedError(Exception):
    """A journal is past what this release reads."""


class Reader:
    """Gathers journals one by one, and makes one report of them."""

    def __init__(self) -> None:
        self.processes = 0
        self._merger = Merger()
        self._notes: dict[str, None] = {}
        self._gaps: dict[str, None] = {}
        self._refused = False
        self._seen: set[tuple[str, str, int]] = set()
        self._conditions: dict[str, dict[str, None]] = {}
        self._decode = lru_cache(maxsize=128)(_decode)  # Ranks write identical lines.

    def read_folder(self, folder: str) -> bool:
        """Every journal in and below `folder`. False if there is none."""
        found = False
        for parent, folders, names in os.walk(folder, onerror=self._unreadable):
            folders.sort()
            for name in sorted(names):
                path = os.path.join(parent, name)
                if name.endswith(SUFFIX) and os.path.isfile(path):
                    self._read_file(path)
                    found = True
                else:
                    self._notes[f"{path} is not a journal, and was not read."] = None
        return found

    def read_run(self, name: str, *folders: str) -> None:
        """One run's journals: a folder that users chose may hold other runs' too."""
        for folder in dict.fromkeys(filter(os.path.isdir, folders)):
            try:
                files = sorted(file for file in os.listdir(folder) if file.startswith(f"{name}-"))
            except OSError as error:
                self._unreadable(error)
                continue
            for file in files:
                self._read_file(os.path.join(folder, file))

    def read_records(self, unwritten: Iterable[dict[str, Any]], host: str, pid: int) -> None:
        """Records that a process could not write anywhere."""
        self._read_process((json.dumps(r).encode() + b"\n" for r in unwritten), "memory", host, pid)

    def gap(self, text: str) -> None:
        self._gaps[text] = None

    def _unreadable(self, error: OSError) -> None:
        self.gap(f"{error.filename} could not be read: {error.strerror}.")

    def _read_file(self, path: str) -> None:
        try:
            with open(path, "rb") as file:
                lines = iter(partial(file.readline, MAX_RECORD_BYTES + 1), b"")
                if process := self._read_header(path, next(lines, b"")):
                    self._read_process(lines, path, *process)
        except OSError as error:
            self._unreadable(error)
        except _RefusedError as error:
            self._refused = True
            self.gap(f"{path} {error}")

    def _read_header(self, path: str, line: bytes) -> tuple[str, int] | None:
        try:
            header = json.loads(line)
            if header["journal"] > VERSION:
                raise _RefusedError(
                    f"is in journal format {header['journal']}, which is newer than this release "
                    f"reads ({VERSION}). Upgrade cuda-init-guard."
                )
            host, pid = str(header["host"]), int(header["pid"])
        except _MALFORMED:
            self.gap(f"{path} is not a journal, or its first line is torn; it was not read.")
            return None
        if not line.endswith(b"\n"):
            self._torn(path, 1)
        if (identity := (os.path.basename(path), host, pid)) in self._seen:
            return None  # The same file, copied in twice.
        self._seen.add(identity)
        self.processes += 1
        self._learn({"machine": header.get("gpus")})
        return host, pid

    def _read_process(self, lines: Iterator[bytes], path: str, host: str, pid: int) -> None:
        findings: dict[int, Finding] = {}  # A later record replaces an earlier one of its id.
        counts: dict[int, int] = {}
        rank = None
        try:
            for number, line in enumerate(lines, 2):
                if len(line) > MAX_RECORD_BYTES:
                    limit = f"{MAX_RECORD_BYTES >> 20} MiB"
                    raise _RefusedError(
                        f"has a record past the size limit of {limit}, in line {number}."
                    )
                try:
                    record = self._decode(line)
                    if "finding" in record:
                        findings[int(record["id"])] = record["finding"]
                    elif "count" in record:
                        counts[int(record["id"])] = int(record["count"])
                    elif "conditions" in record:
                        self._learn(record["conditions"])
                        rank = _optional_int(record["conditions"].get("rank"))
                    elif "note" in record:
                        self._notes[str(record["note"])] = None
                    else:
                        self.gap(str(record["gap"]))
                    if not line.endswith(b"\n"):
                        self._torn(path, number)
                except _MALFORMED:
                    self._torn(path, number)
        finally:
            for key, finding in findings.items():
                self._merger.add(finding, Process(host, pid, rank), counts.get(key, 1))

    def _torn(self, path: str, number: int) -> None:
        self.gap(f"Line {number} of {path} is torn or damaged, so a finding may be missing.")

    def _learn(self, conditions: dict[str, Any]) -> None:
        for name, value in conditions.items():
            if value is not None and name != "rank":
                self._conditions.setdefault(name, {})[str(value)] = None

    def report(self) -> Report:
        seen = self._conditions
        # What torch could see counts for more than what the machine has.
        gpus = [kind for kind in _GPUS if kind in (seen.get("gpus") or seen.get("machine") or ())]
        conditions: dict[str, Any] = {
            name: ", ".join(seen.get(name, ())) or None
            for name in ("torch", "python", "until", "simulation")
        }
        conditions |= {"gpus": gpus[-1] if gpus else "none", "processes": self.processes}
        notes = _shortened(list(self._notes))
        if conditions["gpus"] == "none":
            notes.append(NO_GPU_NOTE)
        if "python" in seen.get("simulation", ()):
            notes.append(_SIMULATION_NOTE)
        if never_ran := ":" in (conditions["until"] or "") and "reached" not in seen:
            notes.append(f"{conditions['until']} never ran, so every touch counted as early.")
        gaps = _shortened(list(self._gaps))
        return Report(conditions, self._merger.findings(), notes, gaps, never_ran, self._refused)


def _decode(line: bytes) -> dict[str, Any]:
    record = dict(json.loads(line).items())
    if "finding" in record:
        record["finding"] = records.decode(record["finding"])
    return record


def _optional_int(value: Any) -> int | None:
    return None if value is None else int(value)


def _shortened(texts: list[str]) -> list[str]:
    more = len(texts) - _MOST_LISTED
    return [*texts[:_MOST_LISTED], f"And {more} more like these."] if more > 1 else texts
