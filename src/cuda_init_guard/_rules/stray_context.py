"""`stray-context`."""

from __future__ import annotations

from cuda_init_guard._model.touch import Incident
from cuda_init_guard._rules import Rule
from cuda_init_guard._rules.fixes import Fix, Kind

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from cuda_init_guard._model.finding import Finding
    from cuda_init_guard._model.history import History

_MAP_LOCATION = Kind("map-location", 'pass map_location="cpu" to torch.load at {place}')
_SET_IN_THREAD = Kind(
    "set-device-in-thread",
    "a new thread starts on GPU 0: call torch.cuda.set_device(local_rank) in it before {place}",
)
_SET_FIRST = Kind(
    "set-device-first",
    "call torch.cuda.set_device(local_rank) before {place}, and name no other GPU there",
)


class StrayContext(Rule):
    """A rank holds a context on GPU 0, beside the one on its own GPU."""

    name = "stray-context"
    summary = "A rank opened a context on GPU 0 as well as on its own GPU."

    def level(self, effects: Sequence[str]) -> str:
        return "warning"

    def placed(self, history: History) -> Iterator[Incident]:
        if not history.rank:
            return
        own = history.rank.local if history.chosen_gpu is None else history.chosen_gpu
        # Until it uses its own GPU, its list may hold that GPU alone, as number 0.
        if own and own in history.contexts and 0 in history.contexts:
            yield Incident(self.name, history.contexts[0])

    def headline(self, finding: Finding) -> str:
        return "a rank opened a context on GPU 0, which is not its own"

    def harm(self, finding: Finding) -> str:
        return (
            "Each such rank keeps about half a gigabyte or more on GPU 0, and whatever it puts "
            'there. Rank 0 is then the first to meet "CUDA out of memory".'
        )

    def fixes(self, finding: Finding) -> Iterator[Fix]:
        if finding.ran_in("torch.serialization"):
            yield Fix(_MAP_LOCATION, finding.culprit)
        else:
            yield Fix(
                _SET_IN_THREAD if finding.ran_in("threading") else _SET_FIRST, finding.own_line
            )
