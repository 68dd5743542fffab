"""The self-test's result."""

from tapreport.analyze.result.finding import Coverage, Finding, by_severity
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.result import Result, Table
from tapreport.analyze.result.verbosity import EVERY_TITLE

from .environment import Environment
from .outcomes import Outcome, StepTiming

_LIMIT = "vLLM's own model runner, and more than one rank"
_ONLY_A_CPU = "This says nothing of a GPU: no CUDA graph, stream or pinned memory was used."


def selftest_result(environment: Environment, outcomes: list[Outcome], seconds: float) -> Result:
    checks = [each for each in outcomes if isinstance(each, Coverage)]
    timings = [each for each in outcomes if isinstance(each, StepTiming)]
    on_cpu, ran = environment.device == "cpu", sum(check.ran for check in checks)
    where = "the CPU" if on_cpu else environment.device_name
    return Result(
        by_severity(each for each in outcomes if isinstance(each, Finding)),
        checks,
        if_clean=f"{count(ran, 'check')} passed on {where}",
        hedge="nothing failed, but ",
        clean_place=f"{len(checks) - ran} not run" if ran < len(checks) else "",
        remarks=[_ONLY_A_CPU] if on_cpu else [],
        limit=_LIMIT,
        facts=_facts(environment, seconds),
        tables=[_table(timings, where)] if timings else [],
        verbosities=(EVERY_TITLE,),
        fields={"environment": environment, "timings": timings, "seconds": round(seconds, 1)},
    )


def _facts(environment: Environment, seconds: float) -> dict[str, str]:
    known = {"capability": environment.capability, "driver": environment.driver, "kernels": environment.kernels}
    return {
        "device": " · ".join([environment.device, environment.device_name, *_named(known)]),
        "versions": " · ".join(_named(environment.versions)),
        "took": f"{seconds:.0f} s",
    }


def _named(values: dict[str, str | None]) -> list[str]:
    return [f"{name} {value}" for name, value in values.items() if value]


def _table(timings: list[StepTiming], where: str) -> Table:
    rows = [
        [
            each.model,
            str(each.batch),
            *(f"{ms:.3f}" for ms in (each.device_ms, each.host_ms, each.copy_ms)),
            f"{each.bytes_read / 1e6:,.0f}",
            _against_target(each),
        ]
        for each in timings
    ]
    header = ["model", "batch", "device ms", "host ms", "copy ms", "MB read", "target on an H100"]
    return Table(f"the tap's part of a decode step at light, on {where}", rows, header)


def _against_target(timing: StepTiming) -> str:
    if timing.target_ms is None:
        return "-"
    return f"{timing.target_ms} ms: {'met' if timing.device_ms <= timing.target_ms else 'missed'}"
