"""Which ranks hold a context on which GPUs."""

from cuda_init_guard._model.report import Report
from cuda_init_guard._report import advice

_MOST_ROWS, _MOST_SPANS = 16, 8


def table(report: Report) -> list[list[str]]:
    """A heading, and a row for each set of GPUs that ranks hold. Empty if no rank holds one."""
    held: dict[tuple[str, int], set[int]] = {}
    for lane in report.lanes:
        if lane.process.rank is not None and lane.gpus:  # A rank's children count as the rank.
            held.setdefault((lane.process.host, lane.process.rank), set()).update(lane.gpus)
    alike: dict[frozenset[int], set[int]] = {}
    for (_, rank), gpus in held.items():
        alike.setdefault(frozenset(gpus), set()).add(rank)
    # Where not all fit, those that hold the most are the ones to see.
    shown = sorted(alike, key=lambda gpus: (-len(gpus), min(alike[gpus])))[:_MOST_ROWS]
    columns = sorted({gpu for gpus in shown for gpu in gpus})
    rows = [
        [_ranks(alike[gpus]), *("x" if gpu in gpus else "." for gpu in columns)]
        for gpus in sorted(shown, key=lambda gpus: min(alike[gpus]))
    ]
    if rest := {rank for gpus in alike.keys() - set(shown) for rank in alike[gpus]}:
        rows.append([advice.counted(len(rest), "more rank"), *[""] * len(columns)])
    return [["rank \\ GPU", *map(str, columns)], *rows] if rows else []


def _ranks(ranks: set[int]) -> str:
    spans = advice.spans(ranks)
    rest = [f"... ({len(ranks)} ranks)"] if len(spans) > _MOST_SPANS else []
    return ", ".join(spans[: _MOST_SPANS - 3 * len(rest)] + rest)
