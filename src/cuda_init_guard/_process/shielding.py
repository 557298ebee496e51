"""The shield in one process: which calls it answers, and who may be left with an old answer."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from cuda_init_guard._model.touch import COUNT, DRIVER, INIT, SHIELDING, Touch
from cuda_init_guard._process.findings import Findings
from cuda_init_guard._runtimes import Call
from cuda_init_guard._shield import (
    AnsweredError,
    UnansweredError,
    answer,
    sees_gpus,
    ways_to_forget,
)
from cuda_init_guard._system.frames import Frame, capture, culprit_index, package_of
from cuda_init_guard._system.interruptions import pass_on_interruption
from cuda_init_guard._system.machine import hides_every_gpu, machine_gpus
from cuda_init_guard._watch.environment import EnvironmentWatch

_LIST = "CUDA_VISIBLE_DEVICES"
# The effects count only in the releases for which torch's table has no row. Other questions, such
# as get_device_name and is_tf32_supported, are answered through the ones here.
_QUESTIONS = {
    "torch.cuda.is_available": DRIVER,
    "torch.cuda.device_count": COUNT,
    "torch.cuda.current_device": INIT,
    "torch.cuda.get_device_properties": INIT,
    "torch.cuda.is_bf16_supported": INIT,
    "torch.cuda.get_arch_list": DRIVER,
    "torch.backends.cudnn.version": (),
    "torch._C._get_accelerator": (),
    "torch.accelerator.is_available": DRIVER,
    "torch.accelerator.device_count": COUNT,
    "torch.accelerator.current_accelerator": (),
    "torch.accelerator.current_device_index": INIT,
    "torch.accelerator.current_device_idx": INIT,
}
CALLS = tuple(Call(path, effects, shield_only=True) for path, effects in _QUESTIONS.items())


class Answer:
    """What torch would have returned, or raised."""

    def __init__(self, result: object = None, error: BaseException | None = None) -> None:
        self._result, self._error = result, error

    def give(self) -> object:
        if self._error:
            raise self._error
        return self._result


class Shielding:
    """Answers questions, and remembers what a change of the device list would make untrue."""

    def __init__(self, findings: Findings) -> None:
        self.calls = CALLS
        self._warn = findings.warn
        self._told_no_gpu: dict[str, Frame] = {}  # The first such line of each package.
        self._forgetters: set[Callable[[], object]] = set()

    def answer(
        self, touch: Touch, call: Call, function: Any, args: Any, kwargs: Any
    ) -> Answer | None:
        """torch's own answer for the current device list, with nothing started or cached.

        None where the real call has to go through; `touch` then says why.
        """
        try:
            if call.path not in _QUESTIONS:
                raise UnansweredError("it needs CUDA in this process")
            given = Answer(result := answer(call.path, function, args, kwargs))
        except AnsweredError as answered:
            pass_on_interruption(answered.error)
            given, result = Answer(error=answered.error), None
        except Exception as error:
            pass_on_interruption(error)
            expected = isinstance(error, UnansweredError)
            touch.unshielded = str(error) if expected else f"the shield failed: {error!r}"
            return None
        self._remember(found_gpu=bool(result))
        touch.accepted = SHIELDING
        return given

    def _remember(self, *, found_gpu: bool) -> None:
        stack = capture()
        self._forgetters.update(ways_to_forget(stack))
        hidden = not found_gpu and hides_every_gpu(os.environ.get(_LIST))
        if hidden and stack and sees_gpus() and machine_gpus() != "none":
            told = stack[culprit_index(stack)]
            self._told_no_gpu.setdefault(package_of(told.module), told)

    def forget(self) -> None:
        """Empties the caches that torch has filled from the shield's answers."""
        forgetters, self._forgetters = self._forgetters, set()
        for forget in list(forgetters):
            forget()

    def list_changed(self, variables: Mapping[str, str | None]) -> None:
        self.forget()
        if hides_every_gpu(listed := variables.get(_LIST)):
            return
        now = "has been unset" if listed is None else f"is now {listed!r}"
        told, self._told_no_gpu = self._told_no_gpu, {}
        for frame in list(told.values()):
            self._warn(
                f"{frame.file}:{frame.line} was told that there is no GPU while {_LIST} was empty, "
                f"and it {now}. CUDA will work, but that code may have chosen its CPU path: "
                "run it after the list is set."
            )

    def outlive_guard(self) -> None:
        """A block has ended, but an empty list is filled in later: one hook stays until then."""

        def wrote(_name: str, listed: str | None) -> None:
            if not hides_every_gpu(listed):
                watch.remove()
                self.list_changed({_LIST: listed})

        if self._told_no_gpu:
            watch = EnvironmentWatch([_LIST], lambda: None, wrote)
            watch.install()
