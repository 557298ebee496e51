"""`early-device-count`."""

from __future__ import annotations

from cuda_init_guard._model.touch import CACHES_COUNT, only_counts
from cuda_init_guard._rules import symptoms
from cuda_init_guard._rules.fixes import Fix, Kind
from cuda_init_guard._rules.hazard import Hazard, when_in_words
from cuda_init_guard._system.frames import TORCH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from cuda_init_guard._model.finding import Finding

_UPGRADE = Kind("upgrade-torch", "upgrade to torch 2.4")


class EarlyDeviceCount(Hazard):
    """An early touch that only counts. It is an error where torch keeps the count."""

    name = "early-device-count"
    summary = "The GPU count was read before the engine's initialisation."

    def covers(self, effects: Sequence[str]) -> bool:
        return only_counts(effects)

    def level(self, effects: Sequence[str]) -> str:
        return "error" if CACHES_COUNT in effects else "warning"

    def headline(self, finding: Finding) -> str:
        verb = "cached" if CACHES_COUNT in finding.effects else "read"
        return f"the GPU count was {verb} {when_in_words(finding.when)}"

    def harm(self, finding: Finding) -> str:
        torch = symptoms.torch_release(finding)
        if CACHES_COUNT in finding.effects:
            later = f"Narrowing CUDA_VISIBLE_DEVICES later ends in {symptoms.COUNT_ASSERT}."
            return f"{torch} keeps this count. {later}"
        return f"{torch} does not keep it, but a caller that does is wrong once the list changes."

    def fixes(self, finding: Finding) -> Iterator[Fix]:
        yield from super().fixes(finding)
        # A line that counts for itself would still be a warning there.
        by_torch = any(site.origin == TORCH for site in finding.chain[-1:])
        if CACHES_COUNT in finding.effects and by_torch:
            yield Fix(_UPGRADE)
