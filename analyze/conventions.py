"""What all commands share: `--json`, the closing lines of `--help`, and the exit code."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from .findings import Verdict

BAD_INPUT = 2
EXIT_CODES = "Exit codes: 0 clean, 1 fault, 2 bad usage or unreadable input, 3 inconclusive."

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def epilog(example: str) -> str:
    return f"Example: {example}\n\n{EXIT_CODES}"


@contextmanager
def verdict_as_exit_code(verdict: Verdict) -> Iterator[None]:
    """Also when the reader stops early, as `head` does."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    raise typer.Exit(int(verdict))
