"""The `tapreport` command."""

import importlib
import io
import pkgutil
import sys
import traceback

import typer

from . import commands
from .conventions import BAD_INPUT, EXIT_CODES
from .errors import InputError
from .findings import Verdict
from .render.json_out import write_json
from .render.terminal import printable

COMMANDS = [module.name for module in pkgutil.iter_modules(commands.__path__)]

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    help="Says which step, rank, request and layer of a recorded vLLM run went wrong first.\n\n"
    "Start the server with VLLM_TAP=1, reproduce, then run `tapreport vllm-tap`, which is short for "
    "`tapreport report vllm-tap`.",
    epilog=EXIT_CODES,
)
for name in COMMANDS:
    importlib.import_module(f"{commands.__name__}.{name}").register(app)


def main(argv: list[str] | None = None) -> None:
    args = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if args and args[0] not in (*COMMANDS, "-h", "--help"):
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
