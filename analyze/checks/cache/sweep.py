"""How long the audit takes to re-check every live row once."""

from tapreport.analyze.result.phrases import count
from tapreport.tap.format.records import Step

_IDLE_SECONDS = 5  # a longer wait for a step is not that step's time


class SweepTime:
    def __init__(self) -> None:
        self._most_read = self._most_live = self._steps = 0
        self._seconds = 0.0
        self._last: tuple[int, float] | None = None

    def add(self, step: Step) -> None:
        if step.audit and (counts := step.audit.counts).audited:
            # A step re-checks fewer rows than its budget if some were freed since they were chosen.
            self._most_read = max(self._most_read, counts.audited + counts.adopted)
            self._most_live = max(self._most_live, counts.audited + counts.adopted + counts.waiting)
        if self._last and self._last[0] + 1 == step.step and 0 <= step.time - self._last[1] < _IDLE_SECONDS:
            self._steps, self._seconds = self._steps + 1, self._seconds + step.time - self._last[1]
        self._last = step.step, step.time

    def words(self) -> str:
        if not self._most_read:
            return ""
        steps = -(-self._most_live // self._most_read)
        seconds = f" ({steps * self._seconds / self._steps:.3g} s)" if self._steps else ""
        return f"; a full sweep takes up to {count(steps, 'step')}{seconds}"
