"""`tapreport diff`."""

from pathlib import Path
from typing import Annotated

import typer

from ...tap.steps import StepRange
from ..conventions import Html, Json, epilog
from ..errors import InputError

Steps = Annotated[str, typer.Option(metavar="A-B", help="Only these steps of the run under test: A-B, A-, -B or A.")]
Req = Annotated[str, typer.Option(metavar="SUBSTR", help="Only its requests whose id contains this.")]
RunId = Annotated[str | None, typer.Option("--run", metavar="ID", help="An earlier run of it, not the latest.")]
Tokenizer = Annotated[str | None, typer.Option(metavar="PATH", help="Show tokens as text with this.")]


def register(app: typer.Typer) -> None:
    app.command(epilog=epilog("tapreport diff tap-good tap-bad --html diff.html"))(diff)


def diff(
    good: Annotated[Path, typer.Argument(metavar="GOOD", help="The tap of a run that was right.")],
    bad: Annotated[Path, typer.Argument(metavar="BAD", help="The tap of the run under test, on the same prompts.")],
    steps: Steps = "",
    req: Req = "",
    run: RunId = None,
    good_run: Annotated[str | None, typer.Option(metavar="ID", help="An earlier run in GOOD, not the latest.")] = None,
    tokenizer: Tokenizer = None,
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Find the first position and layer where a run leaves a good one."""
    from ..diff.recording import Source
    from ..diff.runs import diff_runs
    from ..render.diff_out import write_diff

    write_diff(diff_runs(Source(good, good_run), Source(bad, run, step_range(steps), req), tokenizer), html, as_json)


def step_range(text: str) -> StepRange:
    try:
        return StepRange.parse(text) if text else StepRange()
    except ValueError as error:
        raise InputError(f"--steps {error}") from None
