"""Writes a tap of any size in our own format, without an engine.

It has the shape of the baseline's glm53 tap: the same checkpoints, the first two requests twins, and a split
between them that starts two fifths of the way in and lasts. The fingerprints are random.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tapreport.tap.format.audit import AuditCounts, AuditRecord
from tapreport.tap.format.fingerprints import SKETCH, UNITS_PER_NORM, Fingerprints, pack
from tapreport.tap.format.records import REPLICATED, SHARDED, Checkpoint, Coordinates, Header, NewRequest, Samples, Step
from tapreport.tap.writer.segments import SegmentWriter

_KDA = ("kda.qkv", "kda.g1", "kda.beta", "kda.conv", "kda.state", "kda.out", "kda.conv_after", "kda.state_after")
_MLA = ("mla.q", "mla.out", "mla.slots", "attn.out", "mla.latent", "mla.rope", "mla.reread", "idx.topk", "kv")
_BY_HEAD = {*_KDA, *_MLA[:4]}
_VOCABULARY = 150_000


@dataclass(frozen=True)
class Shape:
    steps: int = 1000
    ranks: int = 4
    layers: int = 45
    requests: int = 8

    @property
    def split_step(self) -> int:
        return self.steps * 2 // 5

    @property
    def split_checkpoint(self) -> str:
        return f"L{self.layers * 3 // 5}.mlp.out"

    def checkpoints(self, rank: int) -> list[Checkpoint]:
        return [
            Checkpoint(f"L{n}.{part}", n, *((SHARDED, rank, self.ranks) if part in _BY_HEAD else (REPLICATED, 0, 1)))
            for n in range(self.layers)
            for part in (*(_MLA if n % 4 == 3 else _KDA), "mlp.in", "mlp.out")
        ]


def write_tap(path: Path, shape: Shape) -> None:
    writer = _Writer(shape)
    folders = [SegmentWriter(path, writer.header(rank), max_bytes=1 << 50) for rank in range(shape.ranks)]
    for number in range(1, shape.steps + 1):
        for folder, step in zip(folders, writer.advance(number), strict=True):
            if folder.needs_segment():
                folder.open_segment(number, writer.admissions(number) if number > 1 else [])
            folder.write(step.encode())
    for folder in folders:
        folder.close()


class _Writer:
    def __init__(self, shape: Shape) -> None:
        self._shape, self._random = shape, np.random.default_rng(0)
        table = shape.checkpoints(0)
        self._replicated = np.array([checkpoint.layout == REPLICATED for checkpoint in table])
        self._split = [checkpoint.name for checkpoint in table].index(shape.split_checkpoint)
        self._reqs = [f"cmpl-{self._random.integers(1 << 62):016x}-0" for _ in range(shape.requests)]
        self._prompt_lens = 21 + 7 * np.maximum(0, np.arange(shape.requests) - 1)
        self._tokens = self._draw(_VOCABULARY, int(self._prompt_lens.max()) + shape.steps).astype(np.int64)
        sketches = np.zeros((shape.requests, len(table)), SKETCH)
        sketches["norm"], sketches["peak"] = 1, 0.1
        sketches["sums"] = self._random.normal(0, UNITS_PER_NORM, sketches["sums"].shape)
        sketches[1, : self._split] = sketches[0, : self._split]
        self._apart = pack(sketches)
        sketches[1] = sketches[0]
        self._together = pack(sketches)

    def header(self, rank: int) -> Header:
        place = rank, Coordinates(rank, 0, 0), Coordinates(self._shape.ranks, 1, 1)
        return Header("bench", 1.79e9, *place, "deep", "synthetic", "bfloat16", "cuda", self._shape.checkpoints(rank))

    def admissions(self, number: int) -> list[NewRequest]:
        """As before step `number`. All but the last token of each prompt is a prefix hit."""
        return [
            NewRequest(req, tokens[: max(length, length + number - 2)].tolist(), length, length - 1, greedy=True)
            for req, tokens, length in zip(self._reqs, self._tokens, self._prompt_lens.tolist(), strict=True)
        ]

    def advance(self, number: int) -> list[Step]:
        """The step on each rank."""
        count, width = self._shape.requests, len(self._replicated)
        rows, ones, positions = np.arange(count), np.ones(count, np.int64), self._prompt_lens + number - 2
        picks, split = self._tokens[rows, positions + 1], number >= self._shape.split_step
        shared, nothing = self._draw(1 << 64, width), np.zeros((count, width), np.uint16)
        batch = Step(
            step=number,
            time=0,
            weight_version=0,
            finished=[],
            admitted=self.admissions(1) if number == 1 else [],
            reqs=self._reqs,
            counts=ones,
            prefill=np.full(count, number == 1),
            host_computed=positions,
            device_computed=positions,
            seq_lens=positions + 1,
            tokens=self._tokens[rows, positions],
            positions=positions,
            slots=((rows + 1) * (1 << 20) + positions)[None],
            rows=rows,
            keys=self._draw(1 << 64, 1)[:, 0],
            fingerprints=Fingerprints(shared, nothing, ""),
            samples=Samples(rows, picks, picks, picks + 1, np.full(count, 1.25), np.zeros(count), ones > 0),
            audit=AuditRecord(
                number, AuditCounts(written=count, audited=4 * count, slots=count, tables=count, states=count)
            ),
        )
        steps = []
        for rank in range(self._shape.ranks):
            hashes = np.where(self._replicated, shared, self._draw(1 << 64, width))
            hashes[1, self._split :] ^= np.uint64(0x5A5A * split)
            fingerprints = Fingerprints(hashes, nothing, self._apart if split else self._together)
            steps.append(batch.on_rank(1.79e9 + number * 0.04 + rank * 1e-4, fingerprints))
        return steps

    def _draw(self, below: int, width: int) -> np.ndarray[tuple[int, ...], np.dtype[np.uint64]]:
        """A row for each request. The twins' are the same."""
        values = self._random.integers(1, below, (self._shape.requests, width), np.uint64)
        values[1] = values[0]
        return values
