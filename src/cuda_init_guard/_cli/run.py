"""`cuda-init-guard run`."""

import argparse
import os
import signal
import subprocess
from contextlib import suppress

from cuda_init_guard._base import SetupError
from cuda_init_guard._cli import common
from cuda_init_guard._journal import BRIEF
from cuda_init_guard._journal.reader import Reader
from cuda_init_guard._tools import launch

_FORWARDED = ("SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGWINCH", "SIGALRM")
_FROM_TERMINAL = ("SIGINT", "SIGQUIT", "SIGWINCH")
_NOT_ARMED = (
    "No process was armed. The command must start a Python that has cuda-init-guard installed, "
    "without -S, and keep the environment. `cuda-init-guard doctor` tests the start-up hook."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    common.add_settings(parser, without=["optional", "exclude"])
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND")


def execute(options: argparse.Namespace) -> int:
    settings = common.load_settings(options)
    command = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not command:
        raise SetupError("nothing to run: give the command after --")
    if settings.journal:
        launch.check_journal_folder(settings.journal)
    reader = Reader()
    with launch.new_run(BRIEF, may_leave_daemons=True) as run:
        watching = settings.changed(
            journal=settings.journal or run.scratch, output=None, format=None
        )
        if options.update_baseline:
            watching = watching.changed(baseline=None, mode=None)
        status = _supervise(command, launch.guarded_environment(watching, run))
        reader.read_run(run.name, settings.journal, run.scratch)
    if not reader.processes:
        reader.gap(_NOT_ARMED)
    report = reader.report()
    if status:
        report.notes.append(f"The command ended with status {status}; later code was not seen.")
    try:
        common.decide(report, settings, options, finished=not status)
        verdict = common.deliver(report, settings, options)
    except SetupError as error:
        if not status:
            raise
        os.write(2, f"cuda-init-guard: {error}\n".encode(errors="backslashreplace"))
    return status or verdict


def _supervise(command: list[str], environment: dict[str, str]) -> int:
    """Returns the command's status, which is 128 + N where signal N ended it, as in a shell."""
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, _frame: object) -> None:
        if process is None:
            early.append(number)
        elif not (signal.Signals(number).name in _FROM_TERMINAL and _in_foreground()):
            process.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED]
    # One that is ignored, as under nohup, stays so for the command.
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in heeded}
    try:
        try:
            process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise SetupError(f"cannot run {command[0]}: {error.strerror}") from None
        for number in early:
            process.send_signal(number)
        status = process.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status


def _in_foreground() -> bool:
    """The terminal then signals the command itself, and a second Ctrl-C would cut its clean-up."""
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
