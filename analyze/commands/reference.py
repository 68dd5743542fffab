"""`tapreport reference`."""

from pathlib import Path
from typing import Annotated

import typer

from ..conventions import Html, Json, epilog
from .diff import Req, RunId, Steps, Tokenizer, step_range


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
) -> None:
    """Feed a run's tokens through transformers, and find the first layer where the engine leaves it."""
    from ..diff.recording import Source
    from ..reference.run import Options, check_against_reference
    from ..render.diff_out import write_diff, write_nothing_to_replay

    source, options = Source(folder, run, step_range(steps), req), Options(model, device, trust_remote_code, tokenizer)
    if outcome := check_against_reference(source, options):
        write_diff(outcome[0], html, as_json, prompts=outcome[1])
    write_nothing_to_replay(html, as_json)
