"""What a rule is."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from types import FrameType

    from cuda_init_guard._model.finding import Finding
    from cuda_init_guard._model.history import History
    from cuda_init_guard._model.touch import Incident, Touch
    from cuda_init_guard._rules.fixes import Fix
    from cuda_init_guard._system.frames import Stack


class Rule:
    """One kind of finding: when it fires, what harm it does, and how to fix it."""

    name: str
    summary: str
    is_hazard = False  # A hazard may do harm later. Every other finding has done it.
    variables: tuple[str, ...] = ()  # Environment variables whose writes it needs to know of.
    absorbs = ""  # A weaker rule, which is not reported for a line that breaks this one.
    see_through: tuple[str, ...] = ()  # Modules that are never the culprit.
    trigger_label = use_label = ""  # What reports call the finding's further sites.

    def level(self, effects: Sequence[str]) -> str:
        return "error"

    # When it fires. A rule overrides the events that concern it.

    def touched(self, touch: Touch, history: History) -> Iterable[Incident]:
        """`touch` is about to take effect."""
        return ()

    def returned(self, touch: Touch, result: object, history: History) -> Iterable[Incident]:
        """The call of `touch` gave `result`."""
        return ()

    def tested(self, touch: Touch, frame: FrameType) -> Iterable[Incident]:
        """`frame` takes the truth of a watched function."""
        return ()

    def raised(self, touch: Touch, error: BaseException, history: History) -> Iterable[Incident]:
        """In a poisoned child, `error` is being reported or ends the process."""
        return ()

    def fork_refused(self, stack: Stack, history: History) -> Iterable[Incident]:
        """A launcher will not fork, because CUDA is initialised."""
        return ()

    def placed(self, history: History) -> Iterable[Incident]:
        """A context has opened, or the process has chosen its GPU."""
        return ()

    def failed_without_devices(self, touch: Touch, error: str) -> Iterable[Incident]:
        """An import that works with GPUs raised `error` with none."""
        return ()

    def is_waiting(self, history: History) -> bool:
        """Whether calls must be watched for this rule although the window has closed."""
        return False

    def awaits_use(self, history: History) -> bool:
        """Whether the next call into the driver, from any library, could break this rule."""
        return False

    # What it says.

    def headline(self, finding: Finding) -> str:
        raise NotImplementedError

    def harm(self, finding: Finding) -> str:
        raise NotImplementedError

    def fixes(self, finding: Finding) -> Iterable[Fix]:
        raise NotImplementedError
