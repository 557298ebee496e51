"""How text reaches a terminal or a log."""

import os
import textwrap
from typing import Any, NamedTuple

WIDTH = 100
_COLOURS = {"error": "1;31", "warning": "1;33", "good": "1;32", "bold": "1", "dim": "2"}
_ASCII_TWIGS = "`- ", "|- ", "|  "


class Style(NamedTuple):
    """What the place that the text goes to can show, and how much its reader wants."""

    colour: bool = False
    encoding: str = "utf-8"
    verbose: bool = False

    @classmethod
    def of(cls, stream: Any, *, verbose: bool = False) -> "Style":
        try:
            terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
        except (AttributeError, ValueError):
            terminal = False
        encoding = getattr(stream, "encoding", None) or "utf-8"
        # Python writes UTF-8 in the C locale, but the terminal behind it may not read it.
        if os.environ.get("LC_ALL") in ("C", "POSIX"):
            encoding = "ascii"
        return cls(terminal and not os.environ.get("NO_COLOR"), encoding, verbose)

    def line(self, text: str, colour: str = "") -> str:
        """Every line passes through here, so that text from users' code stays text."""
        text = printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)
        if text.lstrip().startswith("::"):  # GitHub Actions would obey such a line.
            text = text.replace("::", "\\::", 1)
        return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if colour and self.colour else text

    def wrapped(self, label: str, text: str, colour: str = "") -> list[str]:
        """Quoted error messages stay on one line, so that a search finds them."""
        pieces = printable(text).split('"')
        pieces[1::2] = [quoted.replace(" ", "\0") for quoted in pieces[1::2]]
        lines = textwrap.wrap(
            '"'.join(pieces),
            WIDTH,
            initial_indent=label,
            subsequent_indent=" " * len(label),
            break_long_words=False,
            break_on_hyphens=False,
        )
        return [self.line(line.replace("\0", " "), colour) for line in lines]

    @property
    def twigs(self) -> tuple[str, str, str]:
        """A tree's last branch, any other, and the line that leads down to it."""
        return ("└─ ", "├─ ", "│  ") if self.encoding.lower().startswith("utf") else _ASCII_TWIGS


PLAIN = Style()


def printable(text: str) -> str:
    """Control characters become escapes, and so does the older form of workflow command."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text.replace("##[", "#\\#[")
