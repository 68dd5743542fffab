"""Cuts text so that the page's size does not depend on the run's."""

from markupsafe import escape

from tapreport.analyze.result.phrases import printable, shortened


def fitted(text: str, most: int) -> str:
    """The text without control characters, cut so that it takes at most `most` bytes once it is escaped."""
    text = shortened(text, most)
    while len(escape(printable(text)).encode()) > most:
        text = shortened(text, len(text) * 2 // 3)
    return printable(text)
