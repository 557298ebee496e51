"""The version, and the errors that every layer may raise.

The modules of an armed start import this one only when they need it: each costs 2% of a start.
"""

TYPE_CHECKING = False  # Importing `typing` would cost more than the whole start-up hook.
if TYPE_CHECKING:
    from collections.abc import Iterable

__version__ = "0.1.0"
_MOST_CHOICES_LISTED = 8


class EarlyCudaInitError(RuntimeError):
    """Raised for a finding in `raise` mode and inside `forbid()`."""

    __module__ = "cuda_init_guard"  # Its public name, for tracebacks and pickles.


class SetupError(ValueError):
    """The guard cannot work with what it was given. The message names the cause."""


def unknown(what: str, word: object, valid: "Iterable[str]") -> SetupError:
    from difflib import get_close_matches

    names = list(valid)
    by_lower = {name.lower(): name for name in names}
    nearest = by_lower[get_close_matches(str(word).lower(), by_lower, 1, 0)[0]]
    choices = f" (valid: {', '.join(names)})" if len(names) <= _MOST_CHOICES_LISTED else ""
    return SetupError(f"unknown {what} {word!r}; did you mean {nearest!r}?{choices}")
