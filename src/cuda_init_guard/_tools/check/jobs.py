"""Runs import jobs in parallel, in fresh interpreters or in forks of a clean one."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from cuda_init_guard._journal.reader import Reader
from cuda_init_guard._model.report import Report
from cuda_init_guard._tools.check import child

_COMMAND = [sys.executable, "-m", child.__name__]
_OUTPUT_LINES = 8


@dataclass(frozen=True)
class Job:
    """One import to check, and the conditions to check it under."""

    module: str = ""
    code: str = ""
    packages: Sequence[str] = ()  # These count as the user's own code.
    path: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    blocked: Sequence[str] = ()
    traced: Sequence[str] = ()
    expect_failure: bool = False

    @property
    def statement(self) -> str:
        return self.code if not self.module else f"import {self.module}"


class Outcome(NamedTuple):
    """How a job ended, and where its journal is."""

    job: Job
    journal: str
    failure: str  # Empty where the import ran to its end.


def read(outcomes: Sequence[Outcome]) -> Report:
    reader = Reader()
    for outcome in outcomes:
        if os.path.isdir(outcome.journal):
            reader.read_folder(outcome.journal)
    return reader.report()


class _ForkServer:
    """An interpreter that has imported torch and has verified that CUDA is untouched."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.process = subprocess.Popen(
            _COMMAND,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def answer(self, timeout: float) -> int | None:
        """None where it is silent or gone. A start-up hook may have printed other lines."""
        assert self.process.stdout
        while select.select([self.process.stdout], [], [], timeout)[0]:
            if not (line := self.process.stdout.readline()):
                break
            with suppress(ValueError):
                return int(line)
        return None

    def request(self, folder: Path) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(str(folder)).encode() + b"\n")

    def close(self) -> None:
        with self.process:
            self.process.kill()


class Runner:
    """Does jobs, and ends every process that they start."""

    def __init__(
        self,
        environment: Mapping[str, str],
        scratch: str,
        timeout: float,
        workers: int,
        fork: bool,
        progress: Callable[[int, int, str], None],
    ) -> None:
        self._environment, self._scratch, self._timeout = environment, scratch, timeout
        self._fork, self._progress = fork and hasattr(os, "fork"), progress
        self._pool = ThreadPoolExecutor(workers)
        self._servers: dict[int, _ForkServer] = {}
        self._groups: set[int] = set()

    def close(self) -> None:
        self._fork = False
        self._pool.shutdown(wait=False, cancel_futures=True)
        for group in [*self._groups, *(s.process.pid for s in list(self._servers.values()))]:
            _kill(group)
        self._pool.shutdown()
        for server in self._servers.values():
            server.close()

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        outcomes = []
        for outcome in self._pool.map(self._run_one, jobs):
            outcomes.append(outcome)
            self._progress(len(outcomes), len(jobs), outcome.job.module)
        return outcomes

    def _run_one(self, job: Job) -> Outcome:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        (folder / child.JOB).write_text(json.dumps(asdict(job)), encoding="utf-8")
        server = self._server()
        status = self._forked(server, folder) if server else self._fresh(folder)
        return Outcome(job, str(folder / child.JOURNAL), self._failure(folder, status))

    def _server(self) -> _ForkServer | None:
        thread = threading.get_ident()
        if self._fork and thread not in self._servers:
            self._servers[thread] = _ForkServer(self._environment)
            if self._servers[thread].answer(max(self._timeout, 60)) is None:
                self._fork = False
        return self._servers[thread] if self._fork else None

    def _forked(self, server: _ForkServer, folder: Path) -> int | None:
        server.request(folder)
        if (pid := server.answer(60)) is None:
            self._fork = False
            return self._fresh(folder)
        self._groups.add(pid)
        status = server.answer(self._timeout)
        self._end(pid)
        if status is None:
            server.answer(60)
        return status

    def _fresh(self, folder: Path) -> int | None:
        # The journal is named now, so that it also holds what start-up hooks do.
        environment = {**self._environment, "CUDA_INIT_GUARD_JOURNAL": str(folder / child.JOURNAL)}
        with (
            open(folder / child.OUTPUT, "wb") as output,
            subprocess.Popen(
                [*_COMMAND, folder],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            ) as process,
        ):
            self._groups.add(process.pid)
            try:
                return process.wait(self._timeout)
            except subprocess.TimeoutExpired:
                return None
            finally:
                self._end(process.pid)

    def _end(self, group: int) -> None:
        _kill(group)
        self._groups.discard(group)

    def _failure(self, folder: Path, status: int | None) -> str:
        try:
            error = json.loads((folder / child.RESULT).read_bytes())["error"]
        except (OSError, ValueError):
            if status is None:
                cause = f"timed out after {self._timeout:g} s (see --timeout)"
            elif status < 0:
                cause = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            else:
                cause = f"ended the interpreter, with status {status}"
        else:
            if not error:
                return ""
            cause = f"raised {error}"
        return "\n".join([cause, *_last_lines(folder / child.OUTPUT, cause)])


def _kill(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _last_lines(path: Path, cause: str) -> list[str]:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - 8192))
        lines = file.read().decode(errors="replace").strip().splitlines()
        kept = [line[:300] for line in lines if line.strip(" ^~") and line not in cause]
        return kept[-_OUTPUT_LINES:]
    return []
