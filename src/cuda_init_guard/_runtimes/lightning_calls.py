"""Lightning, under each of its names: `ddp_fork` refuses to start once CUDA is initialised."""

from cuda_init_guard._runtimes import Call, Library


class Lightning(Library):
    """Fabric's launcher holds the check, and the Trainer's launcher imports it from there."""

    title = "Lightning"
    alias_holders = (
        "lightning.pytorch.strategies.launchers.multiprocessing",
        "pytorch_lightning.strategies.launchers.multiprocessing",
    )

    def __init__(self, anchor: str) -> None:
        super().__init__(anchor)
        call = Call(f"{anchor}._check_bad_cuda_fork", (), refuses_fork=True, optional=True)
        self.calls = {call.path: call}

    def is_refusal(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError)  # The check does nothing else.


LIBRARY = Lightning
