"""`tapreport diff`."""

from pathlib import Path
from typing import Annotated

import typer

from tapreport.analyze.cli.options import (
    Html,
    Json,
    Redact,
    Req,
    RunId,
    Steps,
    Tokenizer,
    epilog,
    foreign_formats,
    step_range,
)
from tapreport.analyze.cli.output import finish
from tapreport.analyze.result.errors import InputError


def register(app: typer.Typer) -> None:
    app.command(epilog=epilog("tapreport diff tap-good tap-bad --html diff.html"))(diff)


def diff(
    good: Annotated[Path, typer.Argument(metavar="GOOD", help="The tap of a run that was right.")],
    bad: Annotated[Path, typer.Argument(metavar="BAD", help="The tap of the run under test, on the same prompts.")],
    steps: Steps = "",
    req: Req = "",
    run: RunId = None,
    good_run: Annotated[str | None, typer.Option(metavar="ID", help="An earlier run in GOOD, not the latest.")] = None,
    max_logprob_diff: Annotated[
        float | None, typer.Option(metavar="X", help="A logprob further off is a fault. Within it, quantizing is none.")
    ] = None,
    tokenizer: Tokenizer = None,
    html: Html = None,
    as_json: Json = False,
    redact: Redact = False,
) -> None:
    """Find the first position and layer where a run diverges from a good one."""
    if max_logprob_diff is not None and not max_logprob_diff >= 0:
        raise InputError(f"--max-logprob-diff {max_logprob_diff} is not a number from 0 up")
    from tapreport.analyze.diff.recording import Source
    from tapreport.analyze.diff.runs import diff_runs
    from tapreport.analyze.diff.summary import diff_result

    formats = foreign_formats()
    sources = Source(good, good_run, formats=formats), Source(bad, run, step_range(steps), req, formats=formats)
    finish(
        diff_result(diff_runs(*sources, tokenizer, max_logprob_diff), with_heat=html is not None), as_json, html, redact
    )
