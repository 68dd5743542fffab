"""`tapreport compare`."""

from pathlib import Path
from typing import Annotated

import typer

from tapreport.analyze.cli.options import Json, Redact, epilog
from tapreport.analyze.cli.output import finish
from tapreport.analyze.result.errors import InputError


def register(app: typer.Typer) -> None:
    app.command(epilog=epilog("tapreport compare decode.pt prefill.pt --pos 87"))(compare)


def compare(
    decode: Annotated[Path, typer.Argument(metavar="DECODE.pt", help="A dump of a decode step.")],
    prefill: Annotated[Path, typer.Argument(metavar="PREFILL.pt", help="A dump of the same tokens as a prompt.")],
    pos: Annotated[int, typer.Option(metavar="N", help="The position of the row.")],
    req: Annotated[
        list[str] | None, typer.Option(metavar="SUBSTR", help="The request, if ambiguous. Twice: one for each dump.")
    ] = None,
    rel: Annotated[
        float | None, typer.Option(metavar="X", help="The relative error that counts, in place of the noise floor.")
    ] = None,
    as_json: Json = False,
    redact: Redact = False,
) -> None:
    """Compare one row of two dumps, checkpoint by checkpoint."""
    if rel is not None and not rel >= 0:
        raise InputError(f"--rel {rel} is not a number from 0 up")
    # Imported here, because it brings torch.
    from tapreport.analyze.diff.dumps.judge import compare_dumps

    finish(compare_dumps(decode, prefill, pos, req or [], rel), as_json, redact=redact)
