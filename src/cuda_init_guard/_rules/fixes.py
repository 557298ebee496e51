"""Fixes as records, and the ones that several rules share."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from cuda_init_guard._model.touch import FORBIDDEN
from cuda_init_guard._system.frames import USER, package_of

if TYPE_CHECKING:
    from collections.abc import Iterator

    from cuda_init_guard._model.finding import Finding, Site

KINDS: dict[str, Kind] = {}


class Kind:
    """One way to fix a finding. Its wording may use a fix's `place`, `other` and `subject`."""

    def __init__(self, name: str, wording: str, *, aside: bool = False) -> None:
        self.name = name
        self.wording = wording
        self.aside = aside  # A sentence of its own, and not one more alternative.
        KINDS[name] = self


class Fix(NamedTuple):
    """What to do, and where."""

    kind: Kind
    place: Site | None = None
    other: Site | None = None
    subject: str = ""


DEFER = Kind("defer", "move {place} into the function that needs it")
ASK_STATELESS = Kind("stateless", "ask cuda_init_guard.stateless.{subject}, which freezes nothing")
USE_SHIELD = Kind("shield", "run with CUDA_INIT_GUARD=shield")
DROP_PRELOAD = Kind(
    "drop-preload",
    "drop gunicorn's --preload (preload_app), or move the call into a post_fork hook",
)
RESTART_KERNEL = Kind(
    "restart-kernel",
    "Then restart the kernel: running the cell again does not undo this.",
    aside=True,
)

_STATELESS_TWINS = {
    "device_count": "device_count()",
    "is_available": "is_available()",
    "get_device_capability": "device_capability(0)",
    "get_device_properties": "device_capability(0)",
    "is_bf16_supported": "device_capability(0)",
    "get_device_name": "device_name(0)",
}
_SHIELDED_QUESTIONS = {
    *_STATELESS_TWINS,
    "current_device",
    "get_arch_list",
    "current_accelerator",
    "current_device_index",
    "current_device_idx",
}


def stateless_twin(finding: Finding) -> str:
    """The safe call that can stand for the culprit's; "" unless its own line makes that call."""
    name, culprit = finding.call.rpartition(".")[2], finding.culprit
    places = [n for n, site in enumerate(finding.stack) if site.is_at(culprit)]
    inside = finding.stack[places[-1] + 1 :] if places else []
    is_direct = not inside or inside[0].function == name
    # Of a GPU's properties, only its capability has a twin.
    fits = name != "get_device_properties" or any(w in culprit.source for w in (".major", ".minor"))
    usable = is_direct and fits and _is_editable(finding) and finding.vendor != "amd"
    return _STATELESS_TWINS.get(name, "") if usable else ""


def ask_stateless(finding: Finding) -> Iterator[Fix]:
    if twin := stateless_twin(finding):
        yield Fix(ASK_STATELESS, finding.culprit, subject=twin)


def use_shield(finding: Finding) -> Iterator[Fix]:
    """For a library's early question, which the user cannot edit and the shield can answer."""
    owner, _, name = finding.call.rpartition(".")
    answerable = owner in ("torch.cuda", "torch.accelerator") and name in _SHIELDED_QUESTIONS
    if finding.when:
        is_early = finding.when.phase != FORBIDDEN
    else:  # A harm does not say when its culprit ran.
        is_early = any(site.file.startswith("<frozen importlib") for site in finding.stack)
    in_vain = finding.unshielded or finding.vendor == "amd"
    if answerable and is_early and not (in_vain or finding.allowed or _is_editable(finding)):
        yield Fix(USE_SHIELD)


def _is_editable(finding: Finding) -> bool:
    """The culprit is the user's, or lies in the package that they are checking."""
    culprit, entry = finding.culprit, finding.entry
    return culprit.origin == USER or bool(entry and culprit.is_in(package_of(entry.module)))


def restart_kernel(finding: Finding) -> Iterator[Fix]:
    if any(site.file.startswith("Cell ") for site in finding.stack):
        yield Fix(RESTART_KERNEL)
