"""What the guard shares with those who make touches."""

from collections.abc import Callable
from typing import NamedTuple

from cuda_init_guard._process.answering import Answering
from cuda_init_guard._process.containment import Containment
from cuda_init_guard._process.judge import Judge
from cuda_init_guard._process.logbook import Logbook
from cuda_init_guard._process.recorder import Recorder


class Parts(NamedTuple):
    """`rewire` is called whenever what is worth watching may have changed."""

    judge: Judge
    recorder: Recorder
    logbook: Logbook
    containment: Containment
    answering: Answering
    rewire: Callable[[], None]
    is_watching: Callable[[], bool]
