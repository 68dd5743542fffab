"""Streams a run's steps, with the ranks side by side."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from ..tap.record import Header, Loss
from ..tap.shapes import build
from ..tap.steps import StepRange
from .asides import Aside, is_aside
from .errors import WRONG_SHAPE, InputError, wrong_shape
from .lines import parse_line, read_lines
from .pieces import Piece


class Record(Protocol):
    @property
    def step(self) -> int: ...

    @property
    def time(self) -> float: ...


R = TypeVar("R", bound=Record)
Decoder = Callable[[dict[str, Any], Piece], R]
Place = tuple[int, int]  # a piece's index, and a line's offset in its file

_STEP_NUMBER = re.compile(rb'\{"step": ?(\d{1,18})[,}]')


@dataclass(frozen=True)
class Moment(Generic[R]):
    """One step of one replica, on each rank that recorded it."""

    step: int
    records: dict[int, R]  # by rank, ascending
    places: dict[int, Place]

    @property
    def lead(self) -> R:
        """The lowest rank's record."""
        return next(iter(self.records.values()))


@dataclass
class Skipped:
    """Lines of one file that held no usable record."""

    first_line: int
    count: int = 0
    damaged: int = 0  # those that began like a record


class RankStream(Generic[R]):
    def __init__(
        self,
        pieces: list[Piece],
        steps: StepRange,
        decode: Decoder[R],
        on_loss: Callable[[Loss], None],
        on_aside: Callable[[Aside], bool] = lambda aside: True,
    ) -> None:
        """`on_aside` says whether it knew the record. One that it did not know counts as a skipped line."""
        self._on_aside = on_aside
        self._pieces, self._steps, self._decode, self._on_loss = pieces, steps, decode, on_loss
        self.skipped: dict[Path, Skipped] = {}
        self.goes_on = False  # whether it has steps after the range

    def __iter__(self) -> Iterator[tuple[R, Place]]:
        last = 0
        for index, piece in enumerate(self._pieces):
            following = self._pieces[index + 1].header if index + 1 < len(self._pieces) else None
            if isinstance(following, Header) and following.first_step <= (self._steps.first or 0):
                continue
            for number, (offset, line) in enumerate(read_lines(piece.path, piece.start, piece.end), piece.line):
                peeked = _STEP_NUMBER.match(line)
                if (peeked and int(peeked[1]) < (self._steps.first or 0)) or not line.strip():
                    continue
                record = self._read(piece, number, line)
                if record is None or record.step < (self._steps.first or 0):
                    continue
                if record.step not in self._steps:
                    self.goes_on = True
                    return
                if last and record.step <= last:
                    self._skip(piece, number, damaged=True)
                    continue
                last = record.step
                yield record, (index, offset)

    def reread(self, place: Place) -> R:
        piece = self._pieces[place[0]]
        for _, line in read_lines(piece.path, place[1]):
            if fields := parse_line(line):
                return self._decode(fields, piece)
        raise InputError(f"{piece.path} changed while it was being read")

    def _read(self, piece: Piece, number: int, line: bytes) -> R | None:
        fields = parse_line(line)
        if fields is None or "step" not in fields:
            like_record = fields is None and (line.startswith((b"{", b"\0")) or b'"step"' in line)
            # An unfinished last line is still being written, or was when the server died.
            cut_short = like_record and (not line.endswith(b"\n") or b'{"header"' in line[1:])
            if not cut_short:
                self._skip(piece, number, damaged=like_record)
            return None
        if isinstance(piece.header, Header) and "err" not in fields and is_aside(fields):
            if not self._on_aside(Aside(piece.rank, fields["step"], fields, lambda: f"{piece.path}, line {number}")):
                self._skip(piece, number, damaged=False)
            return None
        try:
            if isinstance(piece.header, Header) and "err" in fields:
                self._on_loss(build(Loss, fields))
                return None
            return self._decode(fields, piece)
        except WRONG_SHAPE as error:
            raise wrong_shape(f"{piece.path}, line {number}", error) from None

    def _skip(self, piece: Piece, number: int, damaged: bool) -> None:
        skipped = self.skipped.setdefault(piece.path, Skipped(number))
        skipped.count += 1
        skipped.damaged += damaged


def side_by_side(streams: dict[int, RankStream[R]]) -> Iterator[Moment[R]]:
    """Every rank of a replica runs the same batches, so a step's number means the same on each."""
    iterators = {rank: iter(stream) for rank, stream in sorted(streams.items())}
    heads = {rank: next(iterator, None) for rank, iterator in iterators.items()}
    while waiting := {rank: head for rank, head in heads.items() if head}:
        step = min(record.step for record, _ in waiting.values())
        due = {rank: head for rank, head in waiting.items() if head[0].step == step}
        yield Moment(step, {rank: head[0] for rank, head in due.items()}, {rank: head[1] for rank, head in due.items()})
        heads.update((rank, next(iterators[rank], None)) for rank in due)
