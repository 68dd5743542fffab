"""Judges one step of a trainer's metrics: JSON Lines, with several rows a step."""

import math
from dataclasses import dataclass, field
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.weights.files import File
from tapreport.analyze.weights.findings import fault, note
from tapreport.analyze.weights.text import parse_json, read_lines

FINITE = ("loss/mean", "optim/grad_norm", "optim/lr")
NAN_COUNT = "loss/nan_count"
JUDGED = (*FINITE, NAN_COUNT)
REPORTED = (*JUDGED, "perf/throughput", "perf/peak_memory", "progress/num_tokens", "progress/num_samples")
_LINES_NAMED = 8


@dataclass(frozen=True)
class MetricValue:
    value: float
    line: int


@dataclass
class StepMetrics:
    file: File
    step: int
    rows: int = 0  # of this step
    last_step: int | None = None
    readings: dict[str, list[MetricValue]] = field(default_factory=dict)  # each metric's last, after any that were bad
    skipped: int = 0
    skipped_lines: list[str] = field(default_factory=list)

    @property
    def values(self) -> dict[str, float | None]:
        return {key: self.readings[key][-1].value if key in self.readings else None for key in REPORTED}

    @property
    def coverage(self) -> Coverage:
        detail = f"{count(self.rows, 'row')} of step {self.step}"
        return Coverage.of("metrics", self.rows, detail, f"no row of step {self.step}")

    def findings(self) -> list[Finding]:
        found = [finding for key in JUDGED for finding in self._judge(key)] if self.rows else [self._absent()]
        if self.skipped:
            more = [f"{self.skipped - _LINES_NAMED:,} more"] if self.skipped > _LINES_NAMED else []
            title = f"{count(self.skipped, 'line')} skipped"
            message = f"{title} in {self.file.name}: {listed(self.skipped_lines + more, _LINES_NAMED + 1)}."
            found.append(note("skipped_lines", title, message, file=self.file.name, evidence={"lines": self.skipped}))
        return found

    def _absent(self) -> Finding:
        reached = "It has no rows." if self.last_step is None else f"Its highest step is {self.last_step}."
        message = f"{self.file.name} has no row of step {self.step}. {reached}"
        return fault("missing_step", f"step {self.step} is not in the metrics", message, **self._place)

    def _judge(self, key: str) -> list[Finding]:
        if key == NAN_COUNT and key not in self.readings:  # Prime-RL's RL trainer does not log it
            return []
        if key not in self.readings:
            message = f"No row of step {self.step} in {self.file.name} has {key}."
            return [fault("missing_metric", f"{key} is missing", message, **self._place)]
        bad = [reading for reading in self.readings[key] if not _is_healthy(key, reading.value)]
        if not bad:
            return []
        title = f"{key} is {bad[-1].value:g}"
        message = f"{title} at step {self.step} ({self.file.name}, line {bad[-1].line})."
        if bad[-1] is (last := self.readings[key][-1]):
            return [fault("bad_metric", title, message, **self._place)]
        message += f" Line {last.line} replaces it with {last.value:g}, as a resumed run does."
        return [note("replaced_metric", title, message, **self._place)]

    @property
    def _place(self) -> dict[str, Any]:
        return {"step": self.step, "file": self.file.name}

    def add(self, number: int, line: str) -> None:
        where = f"{self.file.location.shown}, line {number}"
        line = line.lstrip("\ufeff\0")  # files joined with cat, or zeros left by a crash
        try:
            row = parse_json(line, where) if line.startswith("{") else None
        except ValueError:
            return self._skip(number, "cut short or not JSON")
        if row is None or row.get("step") is None:
            return self._skip(number, "not a JSON object" if row is None else "no step")
        step = _number(row["step"], "step", where)
        if not math.isfinite(step) or step != int(step):
            raise InputError(f"{where}: step is {step}, not a whole number")
        self.last_step = max(int(step), self.last_step or int(step))
        if step == self.step:
            self.rows += 1
            for key in row.keys() & REPORTED:
                earlier = [reading for reading in self.readings.get(key, []) if not _is_healthy(key, reading.value)]
                self.readings[key] = [*earlier[-1:], MetricValue(_number(row[key], key, where), number)]
        return None

    def _skip(self, number: int, why: str) -> None:
        self.skipped += 1
        if self.skipped <= _LINES_NAMED:
            self.skipped_lines.append(f"line {number} ({why})")


def read_metrics(file: File, step: int) -> StepMetrics:
    metrics = StepMetrics(file, step)
    for number, line in read_lines(file):
        metrics.add(number, line)
    if metrics.skipped and metrics.last_step is None:
        raise InputError(f'{file.location.shown} has no JSON line with a "step": {listed(metrics.skipped_lines, 3)}')
    return metrics


def _is_healthy(key: str, value: float) -> bool:
    return value == 0 if key == NAN_COUNT else math.isfinite(value)


def _number(value: Any, key: str, where: str) -> float:
    """Writers of strict JSON spell NaN as null or as a string."""
    if value is None:
        return math.nan
    try:
        if not isinstance(value, bool):
            return value if isinstance(value, int) and abs(value) < 1 << 63 else float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{where}: {key} must be a number, not {value!r:.40}")
