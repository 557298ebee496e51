"""Builds HTML so that a plain string can only ever be text."""

from collections.abc import Sequence
from html import escape

from cuda_init_guard._report.advice import printable


class Markup(str):
    """HTML that `tag` made, and that is not escaped again."""


def tag(selector: str, *children: str, **attributes: str | bool) -> Markup:
    """`selector` is an element's name and its classes, such as "p.fix.dim"."""
    name, *classes = selector.split(".")
    attributes = {"class": " ".join(filter(None, classes)), **attributes}
    written = "".join(
        f" {key}" if value is True else f' {key}="{_escaped(value)}"'
        for key, value in attributes.items()
        if value
    )
    return Markup(f"<{name}{written}>{joined(*children)}</{name}>")


def joined(*children: str) -> Markup:
    return Markup("".join(c if isinstance(c, Markup) else _escaped(c) for c in children))


def preformatted(text: str) -> Markup:
    """A real line break would let CI obey the next line, where the page goes to its log."""
    return tag("pre", Markup("&#10;".join(map(_escaped, text.split("\n")))))


def folded(items: Sequence[str], most: int, noun: str, selector: str = "div") -> Markup:
    """The first `most` items, and the others one click away. `noun` is a plural."""
    if len(items) <= most + 1:
        return tag(selector, *items)
    more = tag("summary", f"{len(items) - most} more {noun}")
    return joined(
        tag(selector, *items[:most]), tag("details.more", more, tag(selector, *items[most:]))
    )


def labelled(*rows: tuple[str, str], **attributes: str) -> Markup:
    """A label beside each row that is not empty."""
    pairs = (joined(tag("dt", label), tag("dd", row)) for label, row in rows if row)
    return tag("dl", *pairs, **attributes)


def section(name: str, title: str, legend: str, *body: str) -> Markup:
    return tag("section", tag("h2", title), legend and tag("p.legend", legend), *body, id=name)


def _escaped(text: str) -> str:
    """Pure ASCII, so that the page survives a standard output of any encoding."""
    return escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()
