"""The `tapreport` command."""

import io
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ..tap.steps import StepRange
from .errors import InputError
from .findings import Verdict
from .render.json_out import write_json, write_report_json
from .render.terminal import printable
from .render.text import write_report_text
from .report import Query, build_report

BAD_INPUT = 2
DEFAULT_REL = 0.05
_EPILOG = "Exit codes: 0 clean, 1 fault, 2 bad usage or unreadable input, 3 inconclusive."

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    help="Says which step, rank, request and layer of a recorded vLLM run went wrong first.\n\n"
    "Start the server with VLLM_TAP=1, reproduce, then run `tapreport vllm-tap`, which is short for "
    "`tapreport report vllm-tap`.",
    epilog=_EPILOG,
)

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command(epilog=f"Example: tapreport vllm-tap --steps 200-320\n\n{_EPILOG}")
def report(
    folder: Annotated[Path | None, typer.Argument(metavar="DIR", help="The tap folder, or one of its files.")] = None,
    steps: Annotated[str, typer.Option(metavar="A-B", help="Only these steps: A-B, A-, -B or A.")] = "",
    req: Annotated[str, typer.Option(metavar="SUBSTR", help="Only requests whose id contains this.")] = "",
    all_pairs: Annotated[bool, typer.Option("--all-pairs", help="List every comparison of twins.")] = False,
    run: Annotated[str | None, typer.Option(metavar="ID", help="An earlier run, not the latest.")] = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="PATH", help="Show tokens as text with this.")] = None,
    as_json: Json = False,
    dumps: Annotated[
        tuple[Path, Path] | None, typer.Option("--compare", metavar="A B", help="The same as `tapreport compare A B`.")
    ] = None,
    pos: Annotated[int | None, typer.Option(hidden=True)] = None,
    rel: Annotated[float, typer.Option(hidden=True)] = DEFAULT_REL,
) -> None:
    """Check a tap: twins, events, ranks and tokens. This is the default command."""
    if dumps:
        if pos is None:
            raise InputError("--compare needs --pos N, the position of the row")
        compare(*dumps, pos, [req] if req else None, rel, as_json)
    if folder is None:
        raise InputError("name a tap folder, as in `tapreport vllm-tap`")
    try:
        step_range = StepRange.parse(steps) if steps else StepRange()
    except ValueError as error:
        raise InputError(f"--steps {error}") from None
    result = build_report(folder, Query(step_range, req, run, all_pairs, tokenizer))
    with _verdict_as_exit_code(result.verdict):
        (write_report_json if as_json else write_report_text)(result)


@app.command(epilog=f"Example: tapreport compare decode.pt prefill.pt --pos 87\n\n{_EPILOG}")
def compare(
    decode: Annotated[Path, typer.Argument(metavar="DECODE.pt", help="A dump of a decode step.")],
    prefill: Annotated[Path, typer.Argument(metavar="PREFILL.pt", help="A dump of the same tokens as a prompt.")],
    pos: Annotated[int, typer.Option(metavar="N", help="The position of the row.")],
    req: Annotated[
        list[str] | None, typer.Option(metavar="SUBSTR", help="The request, if ambiguous. Twice: one for each dump.")
    ] = None,
    rel: Annotated[float, typer.Option(metavar="X", help="The relative error that counts.")] = DEFAULT_REL,
    as_json: Json = False,
) -> None:
    """Compare one row of two dumps, checkpoint by checkpoint."""
    if not rel >= 0:
        raise InputError(f"--rel {rel} is not a number from 0 up")
    # Imported here, because they bring torch.
    from .compare.judge import CAVEAT, compare_dumps
    from .render.compare_text import write_comparison_text

    result = compare_dumps(decode, prefill, pos, req or [], rel)
    with _verdict_as_exit_code(result.verdict):
        if as_json:
            details = {name: value for name, value in vars(result).items() if name != "verdict"}
            write_json(result.verdict, **details, checks=result.checks, caveat=CAVEAT)
        else:
            write_comparison_text(result)


@contextmanager
def _verdict_as_exit_code(verdict: Verdict) -> Iterator[None]:
    """Also when the reader stops early, as `head` does."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    raise typer.Exit(int(verdict))


def main(argv: list[str] | None = None) -> None:
    args = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if args and args[0] not in ("report", "compare", "-h", "--help"):
        args = ["report", *args]
    try:
        app(args, prog_name="tapreport")
    except InputError as error:
        _fail(str(error), "--json" in args)
    except Exception as error:  # Python's own exit code for this is 1, which would read as a fault
        traceback.print_exc()
        _fail(f"could not finish: {type(error).__name__}: {error}", "--json" in args)


def _fail(message: str, as_json: bool) -> None:
    print(f"tapreport: {printable(message)}", file=sys.stderr)
    if as_json:
        write_json(Verdict.INCONCLUSIVE, findings=[], checks=[], error=printable(message))
    sys.exit(BAD_INPUT)
