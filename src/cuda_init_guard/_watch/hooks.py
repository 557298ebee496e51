"""Stands between the program and one of Python's built-in functions."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Hook:
    """Calls `handler(original, ...)`. Like a built-in, it binds to no class and pickles by name."""

    def __init__(self, owner: object, name: str, handler: "Callable[..., Any]") -> None:
        self.__wrapped__ = getattr(owner, name)
        self.__doc__, self.__module__ = self.__wrapped__.__doc__, owner.__name__  # type: ignore[attr-defined]
        self._owner, self._name = owner, name
        self._handler: Callable[..., Any] | None = handler
        setattr(owner, name, self)

    def __call__(self, /, *args: "Any", **kwargs: "Any") -> "Any":
        if self._handler:
            return self._handler(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    @property
    def in_place(self) -> bool:
        return getattr(self._owner, self._name, None) is self

    def remove(self) -> None:
        """Where somebody has wrapped or kept it, it stays, and only passes calls on."""
        self._handler = None
        if self.in_place:
            setattr(self._owner, self._name, self.__wrapped__)

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> "Any":
        from pkgutil import resolve_name

        return resolve_name, (f"{self.__module__}:{self._name}",)

    # os.supports_fd and its relatives are sets of the originals.
    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def hook_all(owner: object, handlers: "dict[str, Callable[..., Any]]") -> list[Hook]:
    """Passes over what this platform or version lacks."""
    return [
        Hook(owner, name, handler) for name, handler in handlers.items() if hasattr(owner, name)
    ]
