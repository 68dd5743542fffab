"""Runs the self-test's parts, one after another."""

import fcntl
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.result import Result

from .environment import Environment, find_environment
from .isolation import PartDiedError, isolated
from .outcomes import Outcome, attempt, failure, not_run, public
from .recording import WRITER_LOG
from .runtime import Runtime, runtime_for
from .serving import check_serving
from .summary import selftest_result
from .timing import time_shapes

Part = Callable[[Runtime, Path], Iterator[Outcome]]

_HANG_SECONDS = 300  # for one part
_WRITER_SECONDS = 15
_MOST_FAILURES = 5  # of one kernel check, in its finding


def run_selftest(device: str | None) -> Result:
    began = time.monotonic()
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(prefix="tapreport-selftest-") as temporary:
        folder = Path(temporary)
        environment = _find_environment(device, folder)
        for name, part in PARTS.items():
            _progress(began, f"{name} on {environment.device} ...")
            for outcome in _run_part(name, part, torch.device(environment.device), folder):
                outcomes.append(outcome)
                if isinstance(outcome, Coverage) and outcome.ran:
                    _progress(began, f"  {outcome.name}")
    return selftest_result(environment, outcomes, time.monotonic() - began)


def _check_kernels(runtime: Runtime, folder: Path) -> Iterator[Outcome]:
    from .kernels import check_kernels  # it may import Triton, which reads its variables only then

    has_run = False
    for check in check_kernels(runtime.device):
        name, has_run = f"kernels: {check.name}", has_run or check.cases > 0
        if check.cases:
            yield Coverage(name, True, check.cases, detail=f"{check.cases:,} cases against the reference")
        if check.skipped or not check.cases:
            yield Coverage(name, False, reason=public(check.skipped or "it has no cases"))
        if check.failures:
            message = (
                f"{len(check.failures):,} of {check.cases:,} cases fail: {'; '.join(check.failures[:_MOST_FAILURES])}."
            )
            yield failure("kernel_mismatch", f"a kernel differs from the reference: {check.name}", message)
    if not has_run and runtime.is_asynchronous:  # a CPU may have only the reference
        yield from not_run("kernels", "no kernel check could run")


PARTS: dict[str, Part] = {"kernels": _check_kernels, "decoder": check_serving, "timing": time_shapes}


def _find_environment(device: str | None, folder: Path) -> Environment:
    def find() -> Iterator[Environment | InputError]:
        _set_variables(folder, interpret=False)
        try:
            yield find_environment(device)
        except InputError as error:
            yield error
        except Exception as error:
            yield InputError(f"the device cannot be used: {type(error).__name__}: {public(str(error))}")

    try:
        (found,) = isolated(find, _HANG_SECONDS)
    except (PartDiedError, TimeoutError) as error:
        raise InputError(f"the device cannot be used: the process that looked for it ended ({error})") from None
    if isinstance(found, InputError):
        raise found
    return found


def _run_part(name: str, part: Part, device: torch.device, folder: Path) -> Iterator[Outcome]:
    def check() -> Iterator[Outcome]:
        _set_variables(folder, interpret=device.type == "cpu")
        with torch.inference_mode():
            yield from part(runtime_for(device), folder)

    try:
        yield from isolated(partial(attempt, name, check), _HANG_SECONDS)
    except TimeoutError as error:
        yield from not_run(name, str(error))
    except PartDiedError as error:
        yield Coverage(name, False, reason="its process died before the end")
        yield failure("selftest_error", f"the process that checks the {name} died", f"It ended with {error}.")
    finally:
        _wait_for_writers(folder)


def _set_variables(folder: Path, interpret: bool) -> None:
    """In a part's process, before Triton is imported. What a compiler leaves behind goes with the folder."""
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    if not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):  # Triton loads libraries from its cache
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))


def _wait_for_writers(folder: Path) -> None:
    """A writer whose engine was killed ends by itself, and holds a lock on its log until then."""
    deadline = time.monotonic() + _WRITER_SECONDS
    for path in folder.glob(f"*/{WRITER_LOG}"):
        with path.open("rb") as log:
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.05)


def _progress(began: float, text: str) -> None:
    print(f"selftest {time.monotonic() - began:4.0f} s  {text}", file=sys.stderr, flush=True)
