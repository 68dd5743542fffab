"""`tapreport DIR`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tapreport.analyze.cli.options import Html, Json, Redact, epilog, foreign_formats, step_range
from tapreport.analyze.cli.output import finish
from tapreport.analyze.result.errors import InputError

from .compare import compare


def register(app: typer.Typer) -> None:
    app.command(epilog=epilog("tapreport vllm-tap --steps 200-320"))(report)


def report(
    folder: Annotated[
        Path | None, typer.Argument(metavar="DIR", help="The tap folder, an archive of it, or one of its files.")
    ] = None,
    steps: Annotated[str, typer.Option(metavar="A-B", help="Only these steps: A-B, A-, -B or A.")] = "",
    req: Annotated[str, typer.Option(metavar="SUBSTR", help="Only requests whose id contains this, in any run.")] = "",
    text: Annotated[
        str | None,
        typer.Option(metavar="SUBSTR", help="Only requests with this in their prompt or output, in any run."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Only steps from then on: an ISO or Unix time, or 2h for 2 hours ago."),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Only steps up to then.")] = None,
    all_pairs: Annotated[bool, typer.Option("--all-pairs", help="List every comparison of twins.")] = False,
    run: Annotated[str | None, typer.Option(metavar="ID", help="An earlier run and not the latest, or `all`.")] = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="PATH", help="Show tokens as text with this.")] = None,
    response: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check a client's saved reply. Its id picks the request.")
    ] = None,
    html: Html = None,
    as_json: Json = False,
    redact: Redact = False,
    dumps: Annotated[
        tuple[Path, Path] | None, typer.Option("--compare", metavar="A B", help="The same as `tapreport compare A B`.")
    ] = None,
    pos: Annotated[int | None, typer.Option(hidden=True)] = None,
    rel: Annotated[float | None, typer.Option(hidden=True)] = None,
) -> None:
    """Check a tap, and say what went wrong first. This is the default command."""
    if dumps:
        if pos is None:
            raise InputError("--compare needs --pos N, the position of the row")
        compare(*dumps, pos, [req] if req else None, rel, as_json, redact)
    if folder is None:
        raise InputError("name a tap folder, as in `tapreport vllm-tap`")
    if text is not None and not text.strip():
        raise InputError("--text is empty", redacted="--text is empty")
    wanted_steps = step_range(steps)
    if "numpy" not in sys.modules:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # it would start a thread for each core, and get no work
    from tapreport.analyze.checks.query import Query
    from tapreport.analyze.checks.run import build_report
    from tapreport.analyze.reader.reply import read_reply
    from tapreport.analyze.reader.time_window import TimeWindow

    window = TimeWindow.parse(since, until)
    reply = read_reply(response) if response else None
    if reply and req not in reply.id and reply.id not in req:
        raise InputError(f"--req {req} is not the request of --response, whose id is {reply.id}")
    query = Query(
        wanted_steps, reply.id if reply else req, run, all_pairs, tokenizer, html is not None, reply, text or "", window
    )
    finish(build_report(folder, query, foreign_formats()), as_json, html, redact)
