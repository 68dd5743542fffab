"""`tapreport set`."""

import fcntl
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tapreport.analyze.cli.options import Json
from tapreport.analyze.cli.output import finish
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, ranks_named
from tapreport.analyze.result.result import Result

if TYPE_CHECKING:
    from tapreport.tap.control import Answer, ControlFile

_SEGMENTS = "tap-rank*.jsonl"
_LEAST_WAIT_SECONDS, _WAIT_SECONDS = 0.3, 10.0
_WAIT_WITHOUT_LOCKS = 2.0  # a network's file system may not show another host's
_EPILOG = (
    "Example: tapreport set vllm-tap --level light\n\n"
    "Exit codes: 0 every rank has it, 2 bad usage or no running server, 3 some rank gave no answer."
)


def register(app: typer.Typer) -> None:
    app.command("set", epilog=_EPILOG)(set_command)


def set_command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that the server records to.")],
    level: Annotated[str | None, typer.Option(metavar="off|guard|light", help="As VLLM_TAP.")] = None,
    req: Annotated[str | None, typer.Option(metavar="SUBSTR", help="As VLLM_TAP_REQ. Empty is all requests.")] = None,
    vectors: Annotated[str | None, typer.Option(metavar="SPEC", help="As VLLM_TAP_VECTORS.")] = None,
    flush: Annotated[bool, typer.Option("--flush", help="Write the fingerprints that wait in memory.")] = False,
    as_json: Json = False,
) -> None:
    """Change what a running server records, until it restarts."""
    from tapreport.tap.control import ControlFile
    from tapreport.tap.settings import SettingError, Settings, SettingsChange

    if (level, req, vectors, flush) == (None, None, None, False):
        raise InputError("give --level, --req, --vectors or --flush")
    change = SettingsChange(secrets.token_hex(8), level, req, vectors, flush)
    if not any(folder.glob(_SEGMENTS)):
        raise InputError(f"no server records to {folder}: give its VLLM_TAP_DIR. Only a server with the tap on listens")
    control = ControlFile(folder)
    try:
        Settings().changed(change)
        control.append(change)
    except (SettingError, UnicodeError) as error:
        raise InputError(str(error)) from None
    except OSError as error:
        raise InputError(f"cannot write {control.path}: {error.strerror}") from None
    answers, writers = _wait(control, change.id)
    if not answers and not writers:
        raise InputError(f"no running server records to {folder}. One that starts later takes its own variables")
    finish(_result(answers, writers, flush), as_json)


def _is_being_written(path: Path) -> bool:
    """A writer locks its open segment."""
    with suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _wait(control: "ControlFile", change: str) -> "tuple[list[Answer], int]":
    """The answers, and how many writers there are. They are counted again and again, as a roll can hide one."""
    from tapreport.tap.control import Answer

    answers, start = list[Answer](), time.monotonic()
    while True:
        time.sleep(_LEAST_WAIT_SECONDS)
        answers += [each for each in control.read() if isinstance(each, Answer) and each.applied == change]
        writers = sum(map(_is_being_written, control.path.parent.glob(_SEGMENTS)))
        if 0 < writers <= len(answers) or time.monotonic() - start > (
            _WAIT_SECONDS if writers else _WAIT_WITHOUT_LOCKS
        ):
            return sorted(answers, key=lambda answer: (answer.run, answer.rank)), writers


def _result(answers: "list[Answer]", writers: int, flush: bool) -> Result:
    findings, said = [], []
    if silent := max(writers - len(answers), 0):
        message = f"{count(silent, 'rank')} gave no answer in {_WAIT_SECONDS:g} s, and may still take the change."
        findings.append(Finding("no_answer", "note", "a rank gave no answer", message, missing_evidence=True))
    for level in dict.fromkeys(answer.level for answer in answers):
        said.append(f"{ranks_named([each.rank for each in answers if each.level == level])} now at level {level}")
    if flush and answers:
        said.append(f"wrote the fingerprints of {count(max(answer.flushed for answer in answers), 'step')}")
    checks = [Coverage.of("ranks", len(answers), "; ".join(said), "none answered")]
    return Result(findings, checks, if_clean="; ".join(said), fields={"answers": answers})
