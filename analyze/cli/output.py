"""Ends a command: writes its result, and exits with its verdict."""

import io
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import typer

from tapreport.analyze.render.json import write_json
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.result import Result


def finish(result: Result, as_json: bool, html: Path | None = None, redact: bool = False) -> NoReturn:
    """Each renderer is imported only if it is used."""
    if redact:
        from tapreport.analyze.result.redaction import redacted

        result = redacted(result)
    if html:
        from tapreport.analyze.render.html import write_html

        write_html(result, html)
    if as_json:
        write_json(result)
    else:
        from tapreport.analyze.render.text import write_text

        write_text(result)
    raise typer.Exit(int(result.verdict))


def guard_standard_streams() -> None:
    """Keeps a failure to write from ending the process with 1, the exit code of a fault."""
    sys.stderr = _guarded(2, sys.stderr, required=False)
    if sys.stdout is None:
        sys.stdout = _guarded(1, None, required=False)
        raise InputError("cannot write to standard output: it is closed")
    sys.stdout = _guarded(1, sys.stdout, required=True)


def _guarded(descriptor: int, stream: Any, required: bool) -> io.TextIOWrapper:
    if stream is None:  # closed: the next file to be opened would get its number
        _discard(descriptor)
    raw = _StandardStream(descriptor, required)
    by_line = descriptor == 2 or raw.isatty()
    return io.TextIOWrapper(
        io.BufferedWriter(raw), stream and stream.encoding, "backslashreplace", line_buffering=by_line
    )


class _StandardStream(io.FileIO):
    def __init__(self, descriptor: int, required: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._required = required

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            _discard(self.fileno())
            # A reader that stops early, as `head` does, has what it wanted, so the verdict's exit code stands.
            if self._required and not isinstance(error, BrokenPipeError):
                raise InputError(f"cannot write to standard output: {error.strerror}") from None
            return len(data)


def _discard(descriptor: int) -> None:
    if (null := os.open(os.devnull, os.O_WRONLY)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
