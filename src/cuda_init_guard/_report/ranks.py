"""Which ranks hold a context on which cards."""

from cuda_init_guard._model.report import Report
from cuda_init_guard._report import words

_MOST_ROWS, _MOST_SPANS = 16, 8


def table(report: Report) -> list[list[str]]:
    """A heading, and a row for each set of cards that ranks hold. Empty if no rank holds one."""
    held: dict[tuple[str, int], set[int]] = {}
    for lane in report.lanes:
        if lane.process.rank is not None and lane.cards:  # A rank's children count as the rank.
            held.setdefault((lane.process.host, lane.process.rank), set()).update(lane.cards)
    alike: dict[frozenset[int], set[int]] = {}
    for (_, rank), cards in held.items():
        alike.setdefault(frozenset(cards), set()).add(rank)
    # Where not all fit, those that hold the most are the ones to see.
    shown = sorted(alike, key=lambda cards: (-len(cards), min(alike[cards])))[:_MOST_ROWS]
    columns = sorted({card for cards in shown for card in cards})
    rows = [
        [_ranks(alike[cards]), *("x" if card in cards else "." for card in columns)]
        for cards in sorted(shown, key=lambda cards: min(alike[cards]))
    ]
    if rest := {rank for cards in alike.keys() - set(shown) for rank in alike[cards]}:
        rows.append([words.counted(len(rest), "more rank"), *[""] * len(columns)])
    return [["rank \\ card", *map(str, columns)], *rows] if rows else []


def _ranks(ranks: set[int]) -> str:
    spans = words.spans(ranks)
    rest = [f"... ({len(ranks)} ranks)"] if len(spans) > _MOST_SPANS else []
    return ", ".join(spans[: _MOST_SPANS - 3 * len(rest)] + rest)
