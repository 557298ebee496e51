"""What a finding means and what to do about it, in words that every format shares."""

from cuda_init_guard._frames import LIBRARY, USER
from cuda_init_guard._model import Finding
from cuda_init_guard._rules import CACHES_COUNT, INITIALIZES_TORCH, STARTS_DRIVER

_ASSERT = '"device >= 0 && device < num_gpus INTERNAL ASSERT FAILED"'
_FORK_ERROR = '"Cannot re-initialize CUDA in forked subprocess"'
_DRIVER_ERROR = '"CUDA driver initialization failed"'

RULE_SUMMARIES = {
    "early-device-count": "The GPU count was read before the engine's initialisation.",
    "early-init": "CUDA was started, or fork poisoned, before the engine's initialisation.",
    "stale-visible-devices": "The device list changed after it was frozen.",
    "fork-after-init": "A forked child used CUDA that its parent had already touched.",
    "uncalled-probe": "A CUDA query was used as a condition without being called.",
    "import-needs-device": "An import raises when no GPU is visible.",
}

_STATELESS = {
    "device_count": "device_count()",
    "is_available": "is_available()",
    "get_device_capability": "device_capability(0)",
    "get_device_properties": "device_capability(0)",
    "is_bf16_supported": "device_capability(0)",
    "get_device_name": "device_name(0)",
}

_INTO_A_FUNCTION = "move {} into the function that needs it"
# When a touch was made -> how to make it later.
_DEFERRALS = {
    "during an import": _INTO_A_FUNCTION,
    "before the first test": _INTO_A_FUNCTION,
    "inside forbid()": "move {} out of the block",
}

# A module in the stack of the fork -> how to start children safely there. The first match wins.
_FORKERS = {
    "gunicorn": "drop gunicorn's --preload (preload_app), or move the call into a post_fork hook",
    "pytest_forked": "keep CUDA out of collection and of unforked tests",
    "torch.utils.data": 'keep CUDA out of the dataset, or pass multiprocessing_context="spawn"',
    "billiard": "run Celery with --pool solo, or move the call into worker_process_init",
    "multiprocessing.forkserver": "take that module out of set_forkserver_preload()",
    "concurrent.futures": 'pass mp_context=multiprocessing.get_context("spawn")',
    "multiprocessing": 'start the child with multiprocessing.get_context("spawn")',
    "": "start a new interpreter (spawn or subprocess) instead of forking",
}


def headline(finding: Finding) -> str:
    effects, when = finding.effects, finding.detail
    started = "the CUDA driver was started" if STARTS_DRIVER in effects else "fork was poisoned"
    started = "CUDA was initialised" if INITIALIZES_TORCH in effects else started
    count = "cached" if CACHES_COUNT in effects else "read"
    frozen = "the device list was frozen" if STARTS_DRIVER in effects else "the count was cached"
    variables = " and ".join(name for name, _, _ in finding.changes)
    return {
        "early-device-count": f"the GPU count was {count} {when}",
        "early-init": f"{started} {when}",
        "stale-visible-devices": f"{variables} changed after {frozen}",
        "fork-after-init": "a forked child tried to use CUDA that its parent had touched",
        "uncalled-probe": f"{finding.call} is tested without being called",
        "import-needs-device": "this import raises when no GPU is visible",
    }[finding.rule]


def changes(finding: Finding) -> str:
    def shown(value: str | None) -> str:
        return "unset" if value is None else f'"{value}"'

    return ", ".join(f"{name}: {shown(old)} -> {shown(new)}" for name, old, new in finding.changes)


def harm(finding: Finding) -> str:
    effects = finding.effects
    torch = f"torch {(finding.torch or '').partition('+')[0]}"
    if finding.rule == "early-device-count":
        if CACHES_COUNT in effects:
            return (
                f"{torch} keeps this count. Narrowing CUDA_VISIBLE_DEVICES later ends in {_ASSERT}."
            )
        return f"{torch} does not keep it, but a caller that does is wrong once the list changes."
    if finding.rule == "early-init":
        fork = f"CUDA in a forked child fails with {_fork_error(finding)}."
        ignored = "The device list is frozen: a later CUDA_VISIBLE_DEVICES is ignored."
        return f"{ignored} {fork}" if STARTS_DRIVER in effects else fork
    if finding.rule == "stale-visible-devices":
        if _was_empty(finding) and STARTS_DRIVER in effects:
            return 'The empty list stays in force, which ends in "No CUDA GPUs are available".'
        if STARTS_DRIVER in effects:
            return (
                "The driver ignores the new value, so work silently lands on the old list's GPUs."
            )
        return f"{torch} keeps the old count. If that is the larger, it ends in {_ASSERT}."
    return {
        "fork-after-init": f"The child cannot use CUDA: {_fork_error(finding)}.",
        "uncalled-probe": "A function is always true, so the GPU branch runs with no GPU too. A "
        "count of 0 then ends in errors such as ZeroDivisionError.",
        "import-needs-device": "A worker with an empty device list, such as a Ray actor that was "
        f"given no GPU, crashes here with {finding.detail}",
    }[finding.rule]


def fix(finding: Finding) -> str:
    line = _line_to_move(finding)
    ways = {
        "early-device-count": lambda: _fix_early(finding),
        "early-init": lambda: _fix_early(finding),
        "stale-visible-devices": lambda: _fix_stale(finding, line),
        "fork-after-init": lambda: [f"run {line} after the fork", _fix_fork(finding)],
        "uncalled-probe": lambda: [f"call it: {finding.call}()"],
        "import-needs-device": lambda: [
            _INTO_A_FUNCTION.format(line),
            "use cuda_init_guard.stateless.device_capability(0), which gives None with no GPU",
        ],
    }[finding.rule]()
    sentences = [", or ".join(way for way in ways if way) + "."]
    if finding.rule == "stale-visible-devices" and _was_empty(finding):
        sentences.append(
            "This is the usual Ray case: an actor with num_gpus=0 imports under an empty list. "
            "Give it num_gpus, or set RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES=1."
        )
    if finding.effects and any(site.file.startswith("Cell ") for site in finding.stack):
        sentences.append("Then restart the kernel: running the cell again does not undo this.")
    return " ".join(sentences)


def accept(finding: Finding) -> str:
    site = finding.culprit
    function = "" if site.function.startswith("<") else f":{site.function}"
    return f'allow = ["{finding.rule}:{site.module}{function}"]'


def _line_to_move(finding: Finding) -> str:
    site = finding.entry or finding.culprit
    return site.location if site.line else f"the call in {site.location}"


def _fix_early(finding: Finding) -> list[str]:
    upgrade = finding.rule == "early-device-count" and CACHES_COUNT in finding.effects
    if finding.culprit.origin == USER and _runs_in(finding, "_pytest") and _is_test(finding):
        return [
            "skip with a condition that leaves CUDA alone: "
            "pytest.mark.skipif(not cuda_init_guard.stateless.is_available(), reason=...)",
            f"move {finding.culprit.location} into a fixture",
        ]
    wording = _DEFERRALS.get(finding.detail, "run {} only after the engine has started")
    defer = wording.format(_line_to_move(finding))
    unload = _FORKERS["gunicorn"] if _runs_in(finding, "gunicorn") else ""
    return [defer, _stateless(finding), "upgrade to torch 2.4" if upgrade else "", unload]


def _fix_stale(finding: Finding, line: str) -> list[str]:
    write = finding.trigger.location if finding.trigger else "the write"
    return [f"run {write} before {line}", _stateless(finding)]


def _fix_fork(finding: Finding) -> str:
    modules = [f"{site.module}." for site in finding.trigger_stack]
    # A library or the user's code that forks by itself is not the launcher further out.
    own = (i for i, s in enumerate(finding.trigger_stack) if s.origin in (USER, LIBRARY))
    inner = modules[max(own, default=0) :]
    if any(module.startswith("pytest_forked.") for module in modules[-6:]):
        inner = modules  # It forks through a helper library.
    if any(site.file.endswith("forkserver.py") for site in finding.trigger_stack):
        return _FORKERS["multiprocessing.forkserver"]
    return next(
        way
        for forker, way in _FORKERS.items()
        if not forker or any(module.startswith(f"{forker}.") for module in inner)
    )


def _stateless(finding: Finding) -> str:
    """Only where the culprit makes the call itself, and somebody here can edit it."""
    name = finding.call.rpartition(".")[2]
    editable = finding.entry is not None and finding.entry[:2] == finding.culprit[:2]
    if editable and name in _STATELESS and finding.chain[-1:] == [finding.culprit]:
        return f"ask cuda_init_guard.stateless.{_STATELESS[name]}, which freezes nothing"
    return ""


def _fork_error(finding: Finding) -> str:
    unknown_to_torch = finding.call == "cuInit" or finding.call.endswith(
        ("backward", "grad", "show")
    )
    return _DRIVER_ERROR if unknown_to_torch else _FORK_ERROR


def _was_empty(finding: Finding) -> bool:
    return any(old == "" and name.endswith("DEVICES") for name, old, _ in finding.changes)


def _runs_in(finding: Finding, package: str) -> bool:
    return any(site.module.startswith(f"{package}.") for site in finding.stack)


def _is_test(finding: Finding) -> bool:
    return "test" in finding.culprit.path and "forbid" not in finding.detail
