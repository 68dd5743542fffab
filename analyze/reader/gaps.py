"""Accounts for what a tap should hold and does not: ranks, steps, lines, and what the recorder lost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, ranks_named, steps_named
from tapreport.analyze.result.store import ResultStore
from tapreport.tap.format.records import LOST_DUMP, LOST_MARK, ErrorRecord
from tapreport.tap.format.step_range import StepRange

from .lines import why_unusable
from .runs import ENDLESS, Run, Tap
from .stream import RankStream, StepGroup

# A record is on disk within a second of its step, so this much lag is a tap still being written.
_RAGGED_SECONDS = 1.0
_RAGGED_STEPS = 3


@dataclass
class _Progress:
    last: int  # the last step accounted for
    seen: bool = False
    absent_since: float | None = None  # the time of the first step that others have and this rank has not


class GapFinder:
    """Follows one replica."""

    def __init__(self, store: ResultStore, removed: dict[int, list[tuple[int, int]]], steps: StepRange) -> None:
        """`removed` has, for each rank, the steps that it left out on purpose. They are missing only if asked for."""
        self._store, self._steps, self._removed, ranks = store, steps, removed, list(removed)
        self._progress = {rank: _Progress(max(steps.first or 1, 1) - 1) for rank in ranks}
        self._last_time = 0.0

    def on_step(self, group: StepGroup[Any]) -> None:
        self._last_time = (group.first_rank if group.records else next(iter(group.digests.values()))).time
        gaps: dict[int, list[int]] = {}
        for rank, progress in self._progress.items():
            if rank in group.records or rank in group.digests:
                if group.step > progress.last + 1:
                    gaps.setdefault(progress.last + 1, []).append(rank)
                progress.last, progress.seen, progress.absent_since = group.step, True, None
            elif progress.absent_since is None:
                progress.absent_since = self._last_time
        for first, ranks in gaps.items():
            self._missing(ranks, first, group.step - 1)

    def finish(self, streams: dict[int, RankStream[Any]]) -> None:
        goes_on = any(stream.goes_on for stream in streams.values())
        end = (self._steps.last or 0) if goes_on else max((p.last for p in self._progress.values()), default=0)
        for rank, progress in self._progress.items():
            if progress.last < (known := min(streams[rank].known_steps, self._steps.last or ENDLESS)):
                self._missing([rank], progress.last + 1, known)
                progress.last = known
            if progress.last >= end or self._is_excused(rank, progress.last + 1, end):
                continue
            lag = self._last_time - (progress.absent_since or 0)
            if not goes_on and progress.seen and (end - progress.last <= _RAGGED_STEPS or lag <= _RAGGED_SECONDS):
                message = (
                    f"Its file stops before {steps_named(progress.last + 1, end)}, as one still being written does."
                )
                note = Finding("ragged_end", "note", "a rank ends early", message, step=progress.last + 1, rank=rank)
                self._store.add_finding(note)
            else:
                self._missing([rank], progress.last + 1, end)
        for rank, stream in streams.items():
            for note in _line_notes(stream, rank):
                self._store.add_finding(note)

    def _is_excused(self, rank: int, first: int, last: int) -> bool:
        return self._steps.first is None and any(a <= first and last <= b for a, b in self._removed[rank])

    def _missing(self, ranks: list[int], first: int, last: int) -> None:
        if ranks := [rank for rank in ranks if not self._is_excused(rank, first, last)]:
            self._store.add_finding(missing_steps(ranks, first, last, len(ranks) == len(self._progress)))


def missing_steps(ranks: list[int], first: int, last: int, everyone: bool) -> Finding:
    """`everyone` says that no rank has them."""
    return Finding(
        "missing_steps",
        "note",
        "steps are missing",
        f"There is no record of {steps_named(first, last)} on {ranks_named(ranks)}."
        + (" The recorder may have dropped them, or VLLM_TAP_MAX_MB removed them." if everyone else ""),
        step=first,
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        evidence={"last_step": last},
        missing_evidence=True,
    )


def missing_rank(rank: int, others: Sequence[Run] = ()) -> Finding:
    message = f"This run has no file for rank {rank}."
    if other := next((run for run in reversed(others) if rank in run.segments), None):
        message += f" {other.segments[rank][0].path} is of another run, {other.id}."
    message += " Copy every host's tap-rank*.jsonl into one folder."
    return Finding("missing_rank", "note", "a rank is missing", message, rank=rank, missing_evidence=True)


def recorder_error(rank: int, record: ErrorRecord) -> Finding:
    when = f" {record.count:,} times in {steps_named(record.step, record.last_step)}" if record.count > 1 else ""
    return Finding(
        "recorder_error",
        "note",
        f"the recorder lost {record.lost}",
        f"Rank {rank} lost {record.lost}{when}: {record.err}",
        step=record.step,
        rank=rank,
        evidence={"count": record.count},
        missing_evidence=record.lost != LOST_DUMP,
    )


def file_notes(tap: Tap, run: Run | None) -> list[Finding]:
    notes = [
        _skipped(f"Skipped {count(lines, 'line')} at the start of {path}.", lines, None, False)
        for path, lines in tap.stray_lines.items()
        if run and path in run.paths
    ]
    for path in tap.unusable:
        if run and path.name.endswith(LOST_MARK) and run.id not in path.name:
            continue
        message = f"{why_unusable(path)}."
        notes.append(Finding("unusable_file", "note", "a file holds no records", message, missing_evidence=True))
    return notes


def _line_notes(stream: RankStream[Any], rank: int) -> Iterator[Finding]:
    for path, skipped in stream.skipped.items():
        damaged = f", {skipped.damaged:,} of them damaged or out of order" if skipped.damaged else ""
        message = f"Skipped {count(skipped.count, 'line')} of {path}, from line {skipped.first_line}{damaged}."
        yield _skipped(message, skipped.count, rank, bool(skipped.damaged))
    for path in sorted(stream.unfinished):
        message = f"Skipped 1 line of {path}, the last: it was cut short by a crash, or is still being written."
        yield Finding("unfinished_line", "note", "a line is unfinished", message, rank=rank, evidence={"lines": 1})


def _skipped(message: str, lines: int, rank: int | None, damaged: bool) -> Finding:
    evidence = {"lines": lines}
    title = "lines were skipped"
    return Finding("skipped_lines", "note", title, message, rank=rank, evidence=evidence, missing_evidence=damaged)
