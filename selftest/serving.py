"""Serves the small decoder with and without the tap, and judges the tap by the real report."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from tapreport.analyze.checks.query import Query
from tapreport.analyze.checks.run import build_report
from tapreport.analyze.result.finding import Coverage, Finding, Verdict
from tapreport.analyze.result.phrases import count
from tapreport.tap.format.roles import layer_in_name

from .decoder import PagedDecoder
from .engine import DecoderEngine, PlantedFault, tapped_engine
from .faults import FAULTS
from .outcomes import Outcome, attempt, describe_error, failure
from .runtime import Runtime
from .scheduler import schedule_traffic

LEVELS = ("guard", "light", "deep")
# The report's checks that must have run on the healthy tap. A journal has no rows for `pairs`.
_REPORT_CHECKS = "counters positions fed cache slots state nonfinite frozen sampler logprobs"
_HEAD_START_SECONDS = 0.2
# A slow host looks like one that waits. So a step counts as waiting only if it outlasts each of these.
_BUSY_SECONDS = (0.02, 0.1, 0.3)
_SYNC_ERROR = "called a synchronizing CUDA operation"  # torch's words

Bits = list[Tensor]  # for each step, on the host


def check_serving(runtime: Runtime, folder: Path) -> Iterator[Outcome]:
    @cache
    def untapped() -> Bits:
        return _serve(runtime, DecoderEngine(runtime, PagedDecoder(runtime.device, None), None, ()))

    for level in LEVELS:
        healthy, faulty = folder / f"{level}-healthy", folder / f"{level}-faulty"
        yield from attempt(f"{level}: healthy run", partial(_check_healthy, runtime, level, healthy, untapped))
        yield from attempt(f"{level}: planted faults", partial(_check_faults, runtime, level, faulty))


def _serve(
    runtime: Runtime, engine: DecoderEngine, around: Callable[[], AbstractContextManager[None]] = nullcontext
) -> Bits:
    """The host runs steps ahead of the device, so that a buffer that it reuses too early does harm."""
    kept = []
    runtime.keep_busy(_HEAD_START_SECONDS)
    for step in schedule_traffic():
        engine.prepare(*step)
        with around():
            kept.append(engine.execute())
    with around():
        engine.finish()
    return [torch.cat([each.flatten().view(torch.uint8) for each in outputs]).cpu() for outputs in kept]


def _check_healthy(runtime: Runtime, level: str, folder: Path, untapped: Callable[[], Bits]) -> Iterator[Outcome]:
    wanted = untapped()
    try:
        with tapped_engine(runtime, level, folder) as engine:
            in_warm_up = runtime.compiled_kernels()
            yield from _judge_logits(runtime, level, _serve(runtime, engine, runtime.forbid_syncs), wanted)
            yield from _check_waits(runtime, level, engine, len(wanted))
    except RuntimeError as error:
        if _SYNC_ERROR not in str(error):
            raise
        yield failure("host_sync", f"the tap waits for the device at {level}", describe_error(error))
        yield Coverage(f"{level}: healthy run", False, reason="a host sync ended it")
        return
    yield from _judge_compiles(level, in_warm_up, runtime.compiled_kernels() - in_warm_up)
    yield from _judge_healthy(level, folder)


def _judge_logits(runtime: Runtime, level: str, found: Bits, wanted: Bits) -> Iterator[Outcome]:
    detail = f"bit for bit against the tap off, in {count(len(found), 'step')}, decoding by {runtime.graphs}"
    yield Coverage(f"{level}: logits", True, len(found), detail=detail)
    if steps := [step for step, pair in enumerate(zip(found, wanted, strict=True), 1) if not torch.equal(*pair)]:
        message = f"The logits or the tokens differ from those with the tap off in {count(len(steps), 'step')}."
        yield failure(
            "logits_changed", f"the tap changes the logits at {level}", f"{message} Step {steps[0]} is the first."
        )


def _check_waits(runtime: Runtime, level: str, engine: DecoderEngine, steps: int) -> Iterator[Outcome]:
    """Torch does not know of every call that waits, so this watches the device itself."""
    name, waiting = f"{level}: host syncs", list(range(1, steps + 1))
    for turn, seconds in enumerate(_BUSY_SECONDS, 2):
        waiting = waiting and list(_steps_that_wait(runtime, engine, f"-{turn}", waiting, seconds))
        if not runtime.is_asynchronous:
            yield Coverage(name, False, reason="a CPU has no queue for the host to wait for")
            return
    detail = f"{count(steps, 'step')} in torch's sync debug mode, and again while the device was kept busy"
    yield Coverage(name, True, steps, detail=detail)
    if waiting:
        message = f"{count(len(waiting), 'step')} returned only after the work that was queued before them had ended."
        yield failure(
            "host_sync", f"the tap waits for the device at {level}", f"{message} Step {waiting[0]} is the first."
        )


def _steps_that_wait(
    runtime: Runtime, engine: DecoderEngine, suffix: str, among: Collection[int], seconds: float
) -> Iterator[int]:
    for number, step in enumerate(schedule_traffic(suffix), 1):
        engine.prepare(*step)
        runtime.keep_busy(seconds if number in among else 0)
        mark = runtime.mark()
        engine.execute()
        if number in among and mark.query():
            yield number
        runtime.synchronize()
    engine.finish()


def _judge_compiles(level: str, in_warm_up: int, later: int) -> Iterator[Outcome]:
    name = f"{level}: warm-up"
    if not in_warm_up + later:
        yield Coverage(name, False, reason="no kernel was seen to be compiled, in warm-up or later")
        return
    yield Coverage(
        name, True, in_warm_up, detail=f"{count(in_warm_up, 'kernel')} compiled before the first step, {later} after"
    )
    if later:
        message = f"{count(later, 'kernel')} had to be compiled while serving, which stalls a step."
        yield failure("late_compile", f"the tap compiles after warm-up at {level}", message)


def _judge_healthy(level: str, folder: Path) -> Iterator[Outcome]:
    report, title = build_report(folder, Query()), f"a healthy run is not clean at {level}"
    ran = [check.name for check in report.checks if check.ran]
    detail = f"the report is {report.verdict.name.lower()}, after {count(len(ran), 'check')}"
    yield Coverage(f"{level}: healthy run", True, report.fields["steps"].count, detail=detail)
    wanted = _REPORT_CHECKS.split() + ([] if level == "guard" else ["pairs"])
    if report.verdict is not Verdict.CLEAN:
        yield failure("false_alarm", title, f"{report.headline}. {report.cause.message if report.cause else ''}")
    elif missing := [name for name in wanted if name not in ran]:
        yield failure("check_not_run", f"the report left out checks at {level}", f"They are {', '.join(missing)}.")


def _check_faults(runtime: Runtime, level: str, folder: Path) -> Iterator[Outcome]:
    with tapped_engine(runtime, level, folder, FAULTS) as engine:
        _serve(runtime, engine)
    alarms = [finding for finding in build_report(folder, Query()).findings if finding.severity == "fault"]
    firsts = {finding.req: finding for finding in reversed(alarms)}
    missed = [each for fault in FAULTS for each in _judge_fault(level, fault, firsts.pop(fault.req, None))]
    detail = f"{len(FAULTS) - len(missed)} of {len(FAULTS)} found, each with its kind, request and layer"
    yield Coverage(f"{level}: planted faults", True, len(FAULTS), detail=detail)
    yield from missed
    if bystander := next(iter(firsts.values()), None):
        message = f"{bystander.title}. {bystander.message}"
        yield failure("false_alarm", f"a request without a fault is blamed at {level}", message)


def _judge_fault(level: str, fault: PlantedFault, found: Finding | None) -> Iterator[Finding]:
    checkpoint = fault.deep_checkpoint if level == "deep" else fault.light_checkpoint
    if not found or (found.kind, found.checkpoint, found.layer) != (fault.kind, checkpoint, layer_in_name(checkpoint)):
        said = _finding_at(found.kind, found.checkpoint) if found else "nothing"
        message = f"For {fault.req}, the report must give {_finding_at(fault.kind, checkpoint)}, and gave {said}."
        yield failure("fault_missed", f"{fault.name} was missed at {level}", message)


def _finding_at(kind: str, checkpoint: str | None) -> str:
    return f"{kind} at {checkpoint}" if checkpoint else kind
