"""What the parts of the self-test yield, and how an error becomes part of that."""

import getpass
import re
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.tap.recorder import CannotPinError, NoKernelsError

_NEXT = "put the output of `tapreport selftest --json` in a bug report"
_NO_MEMORY = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
_PATH = re.compile(r"(?<![\w/])(?:~|\.{1,2})?/[\w.][^\s'\",:;()\[\]]*")
_LONGEST_ERROR = 800


@dataclass(frozen=True)
class StepTiming:
    """Medians, for one decode step at `light`."""

    model: str
    batch: int
    device_ms: float
    host_ms: float
    bytes_read: int
    copy_ms: float  # of a plain device copy of as many bytes
    target_ms: float | None  # for an H100. None on a CPU.
    steps: int


Outcome = Finding | Coverage | StepTiming


def failure(kind: str, title: str, message: str) -> Finding:
    return Finding(kind, "fault", title, public(message), next=_NEXT)


def not_run(name: str, reason: str) -> Iterator[Outcome]:
    """For a check without which the device cannot be called clean."""
    yield Coverage(name, False, reason=public(reason))
    yield Finding("not_run", "note", f"{name} could not be checked", f"{public(reason)}.", missing_evidence=True)


def attempt(name: str, check: Callable[[], Iterable[Outcome]]) -> Iterator[Outcome]:
    """The outcomes of `check`, up to an error and then of that."""
    try:
        yield from check()
    except (NoKernelsError, CannotPinError) as error:
        yield from not_run(name, f"the tap would refuse to record here: {error}")
    except Exception as error:
        if is_out_of_memory(error):
            yield from not_run(name, "too little memory is free")
        else:
            yield Coverage(name, False, reason=f"it raised {type(error).__name__}")
            yield failure("selftest_error", f"{name} raised {type(error).__name__}", describe_error(error))


def is_out_of_memory(error: Exception) -> bool:
    """The recorder's own MemoryError says that one of its buffers is too small, which is a fault."""
    return any(words in str(error) for words in _NO_MEMORY) or (isinstance(error, MemoryError) and not error.args)


def describe_error(error: Exception) -> str:
    """With the innermost of our own lines, by module and not by path."""
    places = [(frame.f_globals.get("__name__", ""), line) for frame, line in traceback.walk_tb(error.__traceback__)]
    ours = [f"{module}:{line}" for module, line in places if module.startswith("tapreport.")]
    text = " ".join(public(str(error)).split())
    if len(text) > _LONGEST_ERROR:  # a compiler's message has the place at its start, and the cause at its end
        text = f"{text[: _LONGEST_ERROR // 2]} ... {text[-_LONGEST_ERROR // 2 :]}"
    return f"{text} (at {', from '.join(reversed(ours[-3:]))})"


def public(text: str) -> str:
    """Without paths, or the host's or the user's name."""
    folders, names = [sys.prefix], {socket.gethostname(): "<host>"}
    for find in (tempfile.gettempdir, Path.home, Path.cwd):
        with suppress(OSError, RuntimeError):
            folders.append(str(find()))
    with suppress(OSError, KeyError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for folder in sorted(folders, key=len, reverse=True):  # the pattern would end at a space
        text = text.replace(folder, folder.replace(" ", "_"))
    text = _PATH.sub("<path>", text)
    for name in filter(None, names):
        text = re.sub(rf"(?<![\w<.]){re.escape(name)}(?![\w>])", names[name], text)
    return text
