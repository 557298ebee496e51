"""accelerate: `notebook_launcher` forks, and refuses to where it expects CUDA to be initialised."""

from cuda_init_guard._runtimes import Call, Library

_LAUNCHER = Call("accelerate.launchers.notebook_launcher", (), refuses_fork=True, optional=True)
# It raises RuntimeError for the failures of the function that it launches, too.
_REFUSALS = (
    "Libraries known to initialize",
    "CUDA has been initialized before the `notebook_launcher`",
)


class Accelerate(Library):
    """Its launcher for notebooks."""

    title = "accelerate"
    alias_holders = ("accelerate",)

    def __init__(self, anchor: str) -> None:
        super().__init__(anchor)
        self.calls = {_LAUNCHER.path: _LAUNCHER}

    def is_refusal(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError) and any(words in str(error) for words in _REFUSALS)


LIBRARY = Accelerate
