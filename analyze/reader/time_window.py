"""`--since` and `--until`: a stretch of time, and the steps of a run that lie in it."""

import re
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from datetime import time as time_of_day

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.phrases import shortened, utc
from tapreport.tap.format.step_range import StepRange

from .replica import Replica

_UNITS = {"s|secs?|seconds?": 1, "m|mins?|minutes?": 60, "h|hrs?|hours?": 3600, "d|days?": 86400, "w|weeks?": 604800}
_NUMBER = r"[0-9]{1,16}(?:\.[0-9]{1,12})?"
_AMOUNT = re.compile(rf"({_NUMBER}) ?({'|'.join(_UNITS)})(?![a-z]) ?")
_RELATIVE = re.compile(rf"-?(?:{_AMOUNT.pattern})+(?:ago)?")
_LAST_SECOND = 1e11  # a larger Unix time counts milliseconds
_FORMS = "write 2026-03-14T09:30:00Z, '2026-03-14 09:30' or 09:30 for local time, a Unix time, or 2h for two hours ago"


@dataclass(frozen=True)
class TimeWindow:
    """In Unix time. Both ends are included, and an end of None is open."""

    since: float | None = None
    until: float | None = None

    @classmethod
    def parse(cls, since: str | None, until: str | None) -> "TimeWindow":
        now = time.time()
        window = cls(_parse("--since", since, now), _parse("--until", until, now))
        if window.since is not None and window.until is not None and window.since > window.until:
            message = f"--since is {utc(window.since)}, which is after --until, {utc(window.until)}"
            raise InputError(message, redacted=message)
        return window

    def __bool__(self) -> bool:
        return self != TimeWindow()

    def __str__(self) -> str:
        return " ".join(f"{word} {utc(end)}" for word, end in vars(self).items() if end is not None)

    def steps_of(self, replica: Replica) -> StepRange | None:
        """None if it has no step in the window. The range takes in the missing steps that may be in it."""
        since, until = self.since, self.until
        before, first = _boundary(replica, lambda when: since is None or when >= since)
        if first is None or (until is not None and first[1] > until):
            return None
        after = None if until is None else _boundary(replica, lambda when: when > until)[1]
        return StepRange(None if since is None else before + 1, after and after[0] - 1)


def time_span(replica: Replica) -> tuple[float, float] | None:
    """The times of its first and its last step."""
    if (first := next(replica.times(None), None)) is None:
        return None
    lasts = (max((when for _, when in replica.times(start)), default=None) for start in reversed(replica.starts))
    return first[1], next(filter(None, lasts), first[1])


def _boundary(replica: Replica, is_late: Callable[[float], bool]) -> tuple[int, tuple[int, float] | None]:
    """The last step that is not late, or 0, and the first that is, with its time. It reads one segment."""

    def starts_late(start: int | None) -> bool:
        first = next(replica.times(start), None)
        return first is None or is_late(first[1])

    before, starts = 0, replica.starts
    for step, when in replica.times(starts[max(bisect_left(starts, True, key=starts_late) - 1, 0)]):
        if is_late(when):
            return before, (step, when)
        before = step
    return before, None


def _parse(flag: str, given: str | None, now: float) -> float | None:
    if given is None:
        return None
    text = " ".join(given.split()).lower()
    if text == "now":
        return now
    if _RELATIVE.fullmatch(text):
        return max(now - sum(float(number) * _seconds(unit) for number, unit in _AMOUNT.findall(text)), 0)
    if re.fullmatch(f"@?{_NUMBER}", text) and not re.fullmatch("20[0-9]{6}", text):
        number = float(text.removeprefix("@"))
        if number < 1000 * _LAST_SECOND:
            return number if number < _LAST_SECOND else number / 1000
    try:
        return _parse_iso(re.sub(r" ?(utc|gmt|z)$", "+00:00", text).upper(), now, whole_day=flag == "--until")
    except (ValueError, OverflowError, OSError):
        message = f"{flag} {shortened(given, 80)!r} is not a time: {_FORMS}"
        raise InputError(message, redacted=f"{flag} is not a time: {_FORMS}") from None


def _seconds(unit: str) -> int:
    return next(seconds for pattern, seconds in _UNITS.items() if re.fullmatch(pattern, unit))


def _parse_iso(text: str, now: float, whole_day: bool) -> float:
    """Without a zone it is local. Without a date it is the last time that the clock showed it."""
    text = re.sub(r" (?=[+-][0-9:]+$)", "", text)
    if re.match("[0-9]{1,2}:", text):
        clock = time_of_day.fromisoformat(text if text[2] == ":" else f"0{text}")
        today = datetime.combine(datetime.fromtimestamp(now, clock.tzinfo).date(), clock)
        return (today if today.timestamp() <= now else today - timedelta(1)).timestamp()
    if day := re.fullmatch(r"([0-9]{4}-?[0-9]{2}-?[0-9]{2})([+-][0-9:]+)?", text):
        text = f"{day[1]}T{'23:59:59.999999' if whole_day else '00:00'}{day[2] or ''}"
    return datetime.fromisoformat(text).timestamp()
