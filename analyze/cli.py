"""The `tapreport` command."""

import atexit
import difflib
import gc
import importlib
import io
import os
import pkgutil
import sys
import traceback
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from . import commands
from .conventions import BAD_INPUT, epilog
from .errors import InputError
from .findings import Verdict
from .render.json_out import write_json
from .render.terminal import printable

COMMANDS = [module.name for module in pkgutil.iter_modules(commands.__path__)]
_OWN_FLAGS = ("-h", "--help", "--version", "--install-completion", "--show-completion")
_HELP = (
    "Says which step, rank, request and layer of a recorded vLLM run went wrong first.\n\n"
    "Start the server with VLLM_TAP=1, reproduce, then run `tapreport vllm-tap`, which is short for "
    "`tapreport report vllm-tap`."
)


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """So that the shell completes the report's flags after `tapreport DIR`."""
        return super().resolve_command(ctx, args if args[0] in COMMANDS else ["report", *args])


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tapreport {version('tapreport')}")
        raise typer.Exit


def _own_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def build_app(only: str | None = None) -> typer.Typer:
    """Setting up a command takes milliseconds that a short report cannot spare, hence `only`."""
    app = typer.Typer(
        cls=_Commands,
        callback=_own_flags,
        add_completion=only is None,
        pretty_exceptions_enable=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
        help=_HELP,
        epilog=epilog("tapreport vllm-tap --html report.html"),
    )
    for name in [only] if only else COMMANDS:
        importlib.import_module(f"{commands.__name__}.{name}").register(app)
    return app


def main(argv: list[str] | None = None) -> None:
    args = sys.argv[1:] if argv is None else argv
    if argv is None:
        _collect_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if args and args[0] not in (*COMMANDS, *_OWN_FLAGS):
            _refuse_misspelling(args[0])
            args = ["report", *args]
        build_app(args[0] if args and args[0] in COMMANDS else None)(args, prog_name="tapreport")
    except InputError as error:
        _fail(str(error), "--json" in args)
    except Exception as error:  # Python's own exit code for this is 1, which would read as a fault
        traceback.print_exc()
        _fail(f"could not finish: {type(error).__name__}: {error}", "--json" in args)


def _collect_rarely() -> None:
    """Imports, and the hundreds of short-lived lists in a glm53 line, would start the cycle collector all the time."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)  # or exiting walks every object once more


def _refuse_misspelling(word: str) -> None:
    if word.isalpha() and not os.path.lexists(word) and (close := difflib.get_close_matches(word, COMMANDS, 1, 0.7)):
        raise InputError(f"{word} does not exist, as a folder or as a command: did you mean `tapreport {close[0]}`?")


def _fail(message: str, as_json: bool) -> None:
    print(f"tapreport: {printable(message)}", file=sys.stderr)
    if as_json:
        write_json(Verdict.INCONCLUSIVE, findings=[], checks=[], error=printable(message))
    sys.exit(BAD_INPUT)
