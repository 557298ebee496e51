"""The `optional` setting: dependencies that may be missing."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase

from cuda_init_guard._settings import Settings
from cuda_init_guard._system.frames import is_within, package_of
from cuda_init_guard._tools.check.jobs import Outcome

_MOST_NAMED = 5


def excuses(outcome: Outcome, settings: Settings) -> bool:
    """`a` does not cover a missing `a.b`: `a` is there then, but broken or too old."""
    missing = outcome.result.missing if outcome.failure else ""
    covered = (fnmatchcase(missing, name) or is_within(name, missing) for name in settings.optional)
    return bool(missing) and any(covered)


def sentence(missing: str, outcomes: Sequence[Outcome]) -> str:
    names = [outcome.job.module or "the code of -c" for outcome in outcomes]
    more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    needs = "need" if names[1:] else "needs"
    return f"{', '.join(names[:_MOST_NAMED])}{more} {needs} {missing}, which is not installed."


def lines_to_paste(outcomes: Sequence[Outcome], settings: Settings, recursive: bool) -> list[str]:
    """The settings under which the imports that failed are no gap, after a line that says so."""
    failed = {o.job.module: o for o in outcomes if o.failure and not excuses(o, settings)}
    missing, broken = set(), []
    for module, outcome in failed.items():
        name, parent = outcome.result.missing, module.rpartition(".")[0]
        if name and package_of(name) not in outcome.job.packages:
            missing.add(name)
        elif recursive and parent and not any(is_within(parent, other) for other in failed):
            broken.append(module)
    # A list in the file is replaced, not added to.
    lists = {
        "optional": (settings.optional, sorted(missing)),
        "exclude": (settings.exclude, broken),
    }
    lines = [f"{key} = {json.dumps([*old, *new])}" for key, (old, new) in lists.items() if new]
    advice = "To check the rest without what failed, put this in pyproject.toml:"
    return [advice, "[tool.cuda-init-guard]", *lines] if lines else []
