"""What all commands share: their common options, and the closing lines of `--help`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tapreport.analyze.result.errors import InputError
from tapreport.tap.format.step_range import StepRange

if TYPE_CHECKING:
    from tapreport.analyze.checks.formats import CheckedFormat

EXIT_CODES = "Exit codes: 0 clean, 1 fault, 2 bad usage or unreadable input, 3 inconclusive."

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Redact = Annotated[
    bool, typer.Option("--redact", help="Show no token, text, request id, path or host, as for a bug report.")
]


def _page_path(path: Path | None) -> Path | None:
    """Refuses before the work is done, and before a typing mistake overwrites a recording."""
    if path is None:
        return None
    if path.is_dir():
        raise InputError(f"--html {path} is a folder: name a file, such as report.html")
    if not path.parent.is_dir():
        raise InputError(f"--html {path}: the folder {path.parent} does not exist")
    if path.suffix in (".jsonl", ".gz", ".pt", ".zip", ".tar", ".tgz") and path.exists():
        raise InputError(f"--html {path} would overwrite a recording: name a file such as report.html")
    return path


Html = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", callback=_page_path, help="Also write one self-contained page.")
]


def epilog(example: str) -> str:
    return f"Example: {example}\n\n{EXIT_CODES}"


Steps = Annotated[str, typer.Option(metavar="A-B", help="Only these steps of the run under test: A-B, A-, -B or A.")]
Req = Annotated[str, typer.Option(metavar="SUBSTR", help="Only its requests whose id contains this.")]
RunId = Annotated[str | None, typer.Option("--run", metavar="ID", help="An earlier run of it, not the latest.")]
Tokenizer = Annotated[str | None, typer.Option(metavar="PATH", help="Show tokens as text with this.")]


def step_range(text: str) -> StepRange:
    try:
        return StepRange.parse(text) if text else StepRange()
    except ValueError as error:
        raise InputError(f"--steps {error}") from None


def foreign_formats() -> "list[CheckedFormat]":
    """The other recorders' formats that every command can read."""
    from tapreport.analyze.glm53 import Glm53Format

    return [Glm53Format()]
