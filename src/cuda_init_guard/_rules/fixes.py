"""Fixes as records, and the ones that several rules share."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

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


def ask_stateless(finding: Finding) -> Iterator[Fix]:
    """Only where the culprit makes the call itself, and somebody here can edit it."""
    twin = _STATELESS_TWINS.get(finding.call.rpartition(".")[2])
    if twin and finding.culprit.is_at(finding.entry) and finding.chain[-1:] == [finding.culprit]:
        yield Fix(ASK_STATELESS, finding.culprit, subject=twin)


def restart_kernel(finding: Finding) -> Iterator[Fix]:
    if any(site.file.startswith("Cell ") for site in finding.stack):
        yield Fix(RESTART_KERNEL)
