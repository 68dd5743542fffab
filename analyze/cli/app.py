"""The `tapreport` command."""

import atexit
import difflib
import gc
import importlib
import os
import pkgutil
import sys
import traceback
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tapreport.analyze.render.json import write_json
from tapreport.analyze.result.errors import BAD_INPUT, InputError
from tapreport.analyze.result.phrases import printable
from tapreport.analyze.result.result import Result

from . import commands
from .options import epilog
from .output import guard_standard_streams
from .resources import shortage

COMMANDS = [module.name for module in pkgutil.iter_modules(commands.__path__)]
_OWN_FLAGS = ("-h", "--help", "--version", "--install-completion", "--show-completion")
_REDACTED_ERROR = "it could not finish. The cause may name a path or a request, so run it without --redact to see it"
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
    try:
        if argv is None:
            _collect_rarely()
            guard_standard_streams()
        _run(args)
    except InputError as error:
        _fail(str(error), error.redacted, args)
    except Exception as error:  # Python's own exit code for this is 1, which would read as a fault
        if (message := shortage(error)) is None and "--redact" not in args:
            traceback.print_exc()
        _fail(message or f"could not finish: {type(error).__name__}: {error}", None, args)


def _run(args: list[str]) -> None:
    if args and args[0] not in (*COMMANDS, *_OWN_FLAGS):
        _refuse_misspelling(args[0])
        args = ["report", *args]
    try:
        build_app(args[0] if args and args[0] in COMMANDS else None)(args, prog_name="tapreport")
    finally:
        sys.stdout.flush()


def _collect_rarely() -> None:
    """Imports, and the hundreds of short-lived lists in a tap's line, would run the cycle collector all the time."""
    gc.set_threshold(20_000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """Exiting would walk every object once more. But Triton's bindings report the objects that survive as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def _refuse_misspelling(word: str) -> None:
    if word.isalpha() and not os.path.lexists(word) and (close := difflib.get_close_matches(word, COMMANDS, 1, 0.7)):
        raise InputError(f"{word} does not exist, as a folder or as a command: did you mean `tapreport {close[0]}`?")


def _fail(message: str, redacted: str | None, args: list[str]) -> None:
    if "--redact" in args:
        message = redacted or _REDACTED_ERROR
    print(f"tapreport: {printable(message)}", file=sys.stderr)
    if "--json" in args:
        with suppress(InputError):
            write_json(Result([], [], fields={"error": printable(message)}))
    sys.exit(BAD_INPUT)
