"""`tapreport weights`."""

import importlib
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tapreport.analyze.cli.options import Json, epilog
from tapreport.analyze.cli.output import finish
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.result import Result

if TYPE_CHECKING:
    from tapreport.analyze.weights.work import Workers

# Not a Path, which would fold the two slashes of s3://.
Source = Annotated[
    str,
    typer.Argument(
        metavar="PATH", help="A model or a trainer's save: a file, a folder, a cached hub name or an s3:// URL."
    ),
]


def register(app: typer.Typer) -> None:
    weights = typer.Typer(no_args_is_help=True, callback=_load_numpy)
    for command, example in (
        (verify, "step_20 --scan-finite --require-file STABLE --metrics metrics.jsonl --expected-step 20"),
        (scan, "s3://bucket/model --csv scan.csv"),
        (diff, "megatron/iter_0001000 hf-export"),
    ):
        weights.command(epilog=epilog(f"tapreport weights {command.__name__} {example}"))(command)
    summary = "Verify, scan or compare model files of any size."
    app.add_typer(
        weights, name="weights", help=summary, epilog=epilog("tapreport weights verify my-model --scan-finite")
    )


def _load_numpy() -> None:
    """Nothing here multiplies matrices, and OpenBLAS's threads spin for a while after they start."""
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        importlib.import_module("numpy")
        del os.environ["OPENBLAS_NUM_THREADS"]


def verify(
    path: Source,
    scan_finite: Annotated[
        bool, typer.Option("--scan-finite", help="Also read every value, for NaN, Inf, dead weights and checksums.")
    ] = False,
    require_file: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A file that must lie beside the weights. Repeatable.")
    ] = None,
    metrics: Annotated[str | None, typer.Option(metavar="FILE", help="The trainer's metrics, as JSON Lines.")] = None,
    expected_step: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=1 << 62, help="The step whose metrics must be healthy.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check that a save is whole, and that it is the model that its config describes."""
    if (metrics is None) != (expected_step is None):
        raise InputError("--metrics and --expected-step go together")
    from tapreport.analyze.weights.session import opened
    from tapreport.analyze.weights.verify.run import verify

    metrics_at = None if metrics is None or expected_step is None else (metrics, expected_step)
    with opened(path) as (workers, [weights]):
        result = verify(workers, weights, scan_finite, require_file or [], metrics_at)
    _finish(workers, result, as_json)


def scan(
    path: Source,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a row for each tensor, and resume from those it has.")
    ] = None,
    large: Annotated[float, typer.Option(metavar="X", help="A magnitude above this gets a note.")] = 100.0,
    as_json: Json = False,
) -> None:
    """Show each tensor's statistics. A value that is not finite, or is above 1e30, is a fault."""
    if not large >= 0:
        raise InputError(f"--large {large} is not a number from 0 up")
    from tapreport.analyze.weights.scan.run import scan
    from tapreport.analyze.weights.session import opened

    with opened(path) as (workers, [weights]):
        result = scan(workers, weights, large, csv)
    _finish(workers, result, as_json)


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="Weights in any format: a file, folder or s3:// URL.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The weights that should equal them.")],
    maps: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="OLD=NEW",
            help="Rename tensors: a regular expression and its replacement, or a JSON file of them. Repeatable.",
        ),
    ] = None,
    only: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Compare only the tensors with a match in their names.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare two models bit for bit, across formats and trainers' layouts, or a quantized one with its source."""
    try:
        selection = None if only is None else re.compile(only)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"--only {only} is not a regular expression: {error}") from None
    from tapreport.analyze.weights.diff.renames import Renames
    from tapreport.analyze.weights.diff.run import diff
    from tapreport.analyze.weights.session import opened

    with opened(a, b) as (workers, [weights_a, weights_b]):
        renames = workers.ranks.agree(lambda: Renames(maps or []), lambda _: None)
        result = diff(workers, weights_a, weights_b, renames, selection)
    _finish(workers, result, as_json)


def _finish(workers: "Workers", result: Result, as_json: bool) -> None:
    if workers.ranks.size > 1 and workers.ranks.rank == 0:
        shares = ", ".join(f"{size / 1e6:,.1f}" for size in workers.bytes_by_rank)
        print(f"{workers.ranks.size} ranks shared the work: {shares} MB", file=sys.stderr)
    if workers.ranks.rank == 0:
        finish(result, as_json)
    raise typer.Exit(int(result.verdict))
