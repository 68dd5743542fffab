"""`tapreport watch`."""

from pathlib import Path
from typing import Annotated

import typer

from tapreport.analyze.cli.options import Redact, epilog
from tapreport.analyze.result.errors import InputError


def register(app: typer.Typer) -> None:
    app.command(epilog=epilog("tapreport watch vllm-tap --metrics-port 9464"))(watch)


def watch(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that a server records to, now or later.")],
    metrics_port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="Serve Prometheus metrics on this port.")
    ] = None,
    metrics_host: Annotated[
        str | None, typer.Option(metavar="HOST", help="The address to serve them on. By default, 127.0.0.1.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each finding.")] = False,
    redact: Redact = False,
) -> None:
    """Check a tap while it is written, and report each finding at once. It runs until it is interrupted."""
    if folder.exists() and not folder.is_dir():
        cause = "is not a folder: `watch` follows the one that a server records to, and `tapreport FILE` reads a file"
        raise InputError(f"{folder} {cause}", redacted=f"DIR {cause}")
    if metrics_host is not None and metrics_port is None:
        raise InputError(message := "--metrics-host needs --metrics-port", redacted=message)
    from tapreport.analyze.cli.watch_loop import WatchLoop

    address = None if metrics_port is None else (metrics_host or "127.0.0.1", metrics_port)
    raise typer.Exit(int(WatchLoop(folder, address, as_json, redact).run()))
