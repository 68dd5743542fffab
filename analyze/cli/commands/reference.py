"""`tapreport reference`."""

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


def register(app: typer.Typer) -> None:
    app.command(epilog=epilog("tapreport reference vllm-tap --req cmpl-7 --device cuda"))(reference)


def reference(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The tap of the run under test.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME_OR_PATH", help="The reference. By default, the model that was served.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where it runs: cpu, cuda, cuda:1, or auto for all devices.")] = "cpu",
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    steps: Steps = "",
    req: Req = "",
    run: RunId = None,
    tokenizer: Tokenizer = None,
    html: Html = None,
    as_json: Json = False,
    redact: Redact = False,
) -> None:
    """Feed a run's tokens through transformers, and find the first layer where the engine diverges from it."""
    from tapreport.analyze.diff.recording import Source
    from tapreport.analyze.reference.run import Options, check_against_reference
    from tapreport.analyze.reference.summary import reference_result

    source = Source(folder, run, step_range(steps), req, formats=foreign_formats())
    outcome = check_against_reference(source, Options(model, device, trust_remote_code, tokenizer))
    finish(reference_result(outcome, with_heat=html is not None), as_json, html, redact)
