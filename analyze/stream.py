"""Streams a run's steps, with the ranks side by side."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from ..tap.record import Header, Loss
from ..tap.shapes import build
from ..tap.steps import StepRange
from .asides import Aside, is_aside
from .errors import WRONG_SHAPE, HiddenHeader, InputError, Vanished, wrong_shape
from .lines import TapFile, line_number, locate, open_file, parse_line, refuse_deep
from .pieces import Piece
from .seeking import seek_step, step_number
from .skim import skim_step


class Record(Protocol):
    @property
    def step(self) -> int: ...

    @property
    def time(self) -> float: ...


R = TypeVar("R", bound=Record)
Decoder = Callable[[dict[str, Any], Piece], R]
Place = tuple[int, int]  # a piece's index, and a line's offset in its file

_WRITER_LAG = 32  # steps by which an `err` record is looked for ahead of its own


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
        skim: bool = False,
        parse: Callable[[bytes], dict[str, Any] | None] = parse_line,
    ) -> None:
        """`on_aside` says whether it knew the record. One that it did not know counts as a skipped line.

        `skim` reads our own format much faster, and is for a `decode` that gives a plain `Step`.
        """
        self._pieces, self._steps, self._decode, self._skim = pieces, steps, decode, skim
        self._on_loss, self._on_aside, self._parse = on_loss, on_aside, parse
        self._first = steps.first or 0
        self.skipped: dict[Path, Skipped] = {}
        self.unfinished: set[Path] = set()  # files in which the run's last line is cut short
        self.goes_on = False  # whether it has steps after the range

    def __iter__(self) -> Iterator[tuple[R, Place]]:
        last = 0
        for index, piece in enumerate(self._pieces):
            following = self._pieces[index + 1].header if index + 1 < len(self._pieces) else None
            if isinstance(following, Header) and following.first_step <= self._first:
                continue
            for record, offset in self._records(piece):
                if record.step not in self._steps:
                    self.goes_on = True
                    return
                if last and record.step <= last:
                    self._skip(piece, offset, damaged=True)
                    continue
                last = record.step
                yield record, (index, offset)

    def reread(self, place: Place) -> R:
        piece = self._pieces[place[0]]
        with open_file(piece.path, self._skims(piece)) as file:
            record, _ = self._read(piece, file, place[1])
        if record is None:
            raise InputError(f"{piece.path} changed while it was being read")
        return record

    def _skims(self, piece: Piece) -> bool:
        return self._skim and isinstance(piece.header, Header)

    def _records(self, piece: Piece) -> Iterator[tuple[R, int]]:
        # A live server's disk budget may remove a segment, whose steps are then reported missing.
        with suppress(Vanished), open_file(piece.path, self._skims(piece)) as file:
            target = self._first - (_WRITER_LAG if isinstance(piece.header, Header) else 0)
            offset = seek_step(file, target, piece.start, piece.end) if target > 1 else piece.start
            while piece.end is None or offset < piece.end:
                record, following = self._read(piece, file, offset)
                if following == offset:
                    return
                if record is not None and record.step >= self._first:
                    yield record, offset
                offset = following

    def _read(self, piece: Piece, file: TapFile, offset: int) -> tuple[R | None, int]:
        """The line's step, if it holds one, and the offset of the next line."""
        if self._skim and isinstance(piece.header, Header):
            skimmed: Any = skim_step(file, offset, len(piece.header.checkpoints))
            if skimmed:
                return skimmed[0], skimmed[1]
        line = file.line_at(offset)
        number = step_number(line)
        if not line or line.isspace() or (number is not None and number < self._first):
            return None, offset + len(line)
        try:
            record = self._interpret(piece, offset, line)
        except WRONG_SHAPE as error:
            raise wrong_shape(locate(piece.path, offset), error) from None
        if isinstance(record, Aside):
            if not self._on_aside(record):
                self._skip(piece, offset, damaged=False)
            record = None
        # An unfinished line is the last: what the server adds to it from now on is not a line of its own.
        return record, offset + len(line) if record or line.endswith(b"\n") else offset

    def _interpret(self, piece: Piece, offset: int, line: bytes) -> R | Aside | None:
        fields = self._parse(line)
        if fields is None:
            like_record = line.startswith((b'{"', b"\0")) or line.strip() == b"{" or b'"step"' in line
            # An unfinished last line is still being written, or was when the server died.
            before_restart = piece.end is not None and offset + len(line) > piece.end
            if like_record and (before_restart or not line.endswith(b"\n")):
                self.unfinished.add(piece.path)
            else:
                self._skip(piece, offset, damaged=like_record)
        elif fields.get("header"):
            if not self._is_next_segment(piece, fields):
                raise HiddenHeader(f"{locate(piece.path, offset)}: another run starts here: put it in its own file")
        elif "step" not in fields:
            self._skip(piece, offset, damaged=False)
        elif isinstance(piece.header, Header) and "err" in fields:
            self._on_loss(build(Loss, fields))
        elif isinstance(piece.header, Header) and is_aside(fields):
            refuse_deep(fields)
            return Aside(piece.rank, fields["step"], fields, partial(locate, piece.path, offset))
        else:
            return self._decode(fields, piece)
        return None

    def _is_next_segment(self, piece: Piece, header: dict[str, Any]) -> bool:
        """Segments that were joined into one file read as one, unless they are also here on their own."""
        own = piece.header
        if not isinstance(own, Header) or (header.get("run"), header.get("rank")) != (own.run, own.rank):
            return False
        return all(header.get("segment") != getattr(each.header, "segment", None) for each in self._pieces)

    def _skip(self, piece: Piece, offset: int, damaged: bool) -> None:
        if piece.path not in self.skipped:
            self.skipped[piece.path] = Skipped(line_number(piece.path, offset))
        self.skipped[piece.path].count += 1
        self.skipped[piece.path].damaged += damaged


def side_by_side(streams: dict[int, RankStream[R]]) -> Iterator[Moment[R]]:
    """Every rank of a replica runs the same batches, so a step's number means the same on each."""
    iterators = {rank: iter(stream) for rank, stream in sorted(streams.items())}
    heads = {rank: next(iterator, None) for rank, iterator in iterators.items()}
    while waiting := {rank: head for rank, head in heads.items() if head}:
        step = min(record.step for record, _ in waiting.values())
        due = {rank: head for rank, head in waiting.items() if head[0].step == step}
        yield Moment(step, {rank: head[0] for rank, head in due.items()}, {rank: head[1] for rank, head in due.items()})
        heads.update((rank, next(iterators[rank], None)) for rank in due)
