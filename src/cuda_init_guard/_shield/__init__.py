"""Answers that start nothing: torch's own Python, run over what a helper process has seen."""


class UnansweredError(Exception):
    """The real call has to be made. The message says why."""


class AnsweredError(Exception):
    """The answer is an exception: the one that torch would have raised."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error
