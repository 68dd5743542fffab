"""`tapreport probe`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from tapreport.analyze.cli.options import Json, epilog, foreign_formats
from tapreport.analyze.cli.output import finish
from tapreport.analyze.result.errors import InputError


def register(app: typer.Typer) -> None:
    app.command(epilog=epilog('tapreport probe http://localhost:8000 vllm-tap --prompt "The capital of France is"'))(
        probe
    )


def probe(
    url: Annotated[str, typer.Argument(metavar="URL", help="A running vLLM server with the tap on.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that it records to.")],
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Sent as it is, with no chat template.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="IDS", help="The prompt as token ids: 1,2,3.")] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=2, help="How many tokens to decode.")] = 32,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the first that it serves.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", min=0.1, max=1e6, help="For each request.")] = 600,
    as_json: Json = False,
) -> None:
    """Send twins to a running server, replay them as a prefill, and compare. It uses OPENAI_API_KEY if that is set."""
    if (prompt is None) == (tokens is None):
        raise InputError("give either --prompt TEXT or --tokens IDS")
    if prompt == "":
        raise InputError("--prompt is empty")
    from tapreport.analyze.probe.experiment import run_probe
    from tapreport.analyze.probe.server import Server

    finish(
        run_probe(Server(url, timeout), folder, prompt or _ids(tokens or ""), max_tokens, model, foreign_formats()),
        as_json,
    )


def _ids(text: str) -> list[int]:
    words = re.split(r"[\s,]+", text.strip().removeprefix("[").removesuffix("]").strip(", \t\r\n"))
    if not all(re.fullmatch("[0-9]{1,10}", word) for word in words):
        raise InputError(f"--tokens {text} is not a list of token ids, such as 1,2,3")
    return [int(word) for word in words]
