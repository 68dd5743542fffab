"""Builds HTML in which a string is text unless it was built here."""

from collections.abc import Iterable
from html import escape

from ...phrases import shortened
from ..terminal import printable

_LONGEST_TEXT = 2000  # bytes
_WIDEST_CHARACTER = len("&quot;")


class Markup(str):
    """Finished HTML."""


Content = str | None | Iterable["Content"]


def tag(name: str, *children: Content, **attributes: str | int | None) -> Markup:
    """`css` is the class. An attribute of None or "" is left out."""
    written = "".join(
        f' {"class" if key == "css" else key.replace("_", "-")}="{_text(str(value))}"'
        for key, value in attributes.items()
        if value not in (None, "")
    )
    return Markup(f"<{name}{written}>{_join(children)}</{name}>")


def _join(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _text(content)
    return "".join(map(_join, content or ()))


def fitted(text: str, most: int) -> str:
    """The text, cut so that it takes at most `most` bytes of the page."""
    text = shortened(text, most)
    while len(_escaped(text).encode()) > most:
        text = shortened(text, len(text) * 2 // 3)
    return text


def _text(text: str) -> str:
    return _escaped(text if len(text) * _WIDEST_CHARACTER <= _LONGEST_TEXT else fitted(text, _LONGEST_TEXT))


def _escaped(text: str) -> str:
    return escape(printable(text))
