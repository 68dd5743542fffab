"""`tapreport selftest`."""

import signal
import sys
from typing import Annotated

import typer

from tapreport.analyze.cli.options import Json, epilog
from tapreport.analyze.cli.output import finish


def register(app: typer.Typer) -> None:
    app.command(epilog=epilog("tapreport selftest --device cuda:1 --json"))(selftest)


def selftest(
    device: Annotated[
        str | None, typer.Option(metavar="D", help="cpu, cuda or cuda:N. By default the first GPU, or else the CPU.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check that the recorder is right and cheap on this machine's device. It needs no vLLM and no download."""
    from tapreport.selftest.run import run_selftest

    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    try:
        result = run_selftest(device)
    finally:
        signal.signal(signal.SIGTERM, before)
    finish(result, as_json)
