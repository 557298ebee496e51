"""`early-init`."""

from __future__ import annotations

from cuda_init_guard._model.touch import INITIALIZES_TORCH, STARTS_DRIVER, only_counts
from cuda_init_guard._rules import symptoms
from cuda_init_guard._rules.hazard import Hazard, when_in_words

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from cuda_init_guard._model.finding import Finding

# The gravest first.
_DEEDS = {INITIALIZES_TORCH: "CUDA was initialised", STARTS_DRIVER: "the CUDA driver was started"}


class EarlyInit(Hazard):
    """An early touch that does more than count."""

    name = "early-init"
    summary = "CUDA was started, or fork poisoned, before the engine's initialisation."
    absorbs = "early-device-count"

    def covers(self, effects: Sequence[str]) -> bool:
        return not only_counts(effects)

    def headline(self, finding: Finding) -> str:
        deeds = (words for effect, words in _DEEDS.items() if effect in finding.effects)
        return f"{next(deeds, 'fork was poisoned')} {when_in_words(finding.when)}"

    def harm(self, finding: Finding) -> str:
        fork = f"CUDA in a forked child fails with {symptoms.in_forked_child(finding)}."
        ignored = "The device list is frozen: a later CUDA_VISIBLE_DEVICES is ignored."
        return f"{ignored} {fork}" if STARTS_DRIVER in finding.effects else fork
