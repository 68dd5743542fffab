"""What all commands share: `--json`, the closing lines of `--help`, and the exit code."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from .errors import InputError
from .findings import Verdict

BAD_INPUT = 2
EXIT_CODES = "Exit codes: 0 clean, 1 fault, 2 bad usage or unreadable input, 3 inconclusive."

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def _page_path(path: Path | None) -> Path | None:
    """Refuses before the work is done, and before a slip of the hand overwrites a recording."""
    if path is None:
        return None
    if path.is_dir():
        raise InputError(f"--html {path} is a folder: name a file, such as report.html")
    if not path.parent.is_dir():
        raise InputError(f"--html {path}: the folder {path.parent} does not exist")
    if path.suffix in (".jsonl", ".gz", ".pt") and path.exists():
        raise InputError(f"--html {path} would overwrite a recording: name a file such as report.html")
    return path


Html = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", callback=_page_path, help="Also write one self-contained page.")
]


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
