"""Questions about GPUs that freeze nothing, and so are safe at module level and in `skipif`.

Each call reads CUDA_VISIBLE_DEVICES afresh and asks NVML, or where that cannot answer, the driver
in a child process. None imports torch, starts the CUDA driver here, keeps anything or raises.
They know NVIDIA's cards only.
"""

from cuda_init_guard._system.cards import Card as _Card
from cuda_init_guard._system.cards import visible_cards as _visible_cards

__all__ = ["device_capability", "device_count", "device_name", "is_available"]


def device_count() -> int:
    """How many GPUs a process that started CUDA now would have."""
    return len(_visible_cards(ordered=False))


def is_available() -> bool:
    """Whether there is at least one."""
    return device_count() > 0


def device_capability(index: int = 0) -> tuple[int, int] | None:
    """(major, minor) of a visible GPU, or None if there is no such device."""
    card = _card(index)
    return card.capability if card else None


def device_name(index: int = 0) -> str | None:
    """The name of a visible GPU, or None if there is no such device."""
    card = _card(index)
    return card.name if card else None


def _card(index: int) -> _Card | None:
    cards = _visible_cards(ordered=True)
    return next((card for place, card in enumerate(cards) if place == index), None)
