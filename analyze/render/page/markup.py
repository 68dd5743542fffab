"""Builds HTML in which a string is text unless it was built here."""

from collections.abc import Iterable
from html import escape

from ...phrases import shortened
from ..terminal import printable

_LONGEST_TEXT = 1200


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


def _text(text: str) -> str:
    return escape(printable(shortened(text, _LONGEST_TEXT)))
