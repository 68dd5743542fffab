"""Sums up cache rows in spans, as they are written and as a KV connector may have loaded them.

The report compares the two, since one server may load what another stored.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tapreport.tap.format.audit import SPAN_ROWS, SPAN_SUMS, CacheSpans
from tapreport.tap.format.fingerprints import pack
from tapreport.tap.format.prefix_keys import PrefixKeys
from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Floats, Hashes, Ints
from tapreport.tap.messages.block_tables import BlockTables, CacheRows

from .kv_blocks import KVBlockLedger, Words

_LARGEST = float(np.finfo(np.float16).max)


class SpanWriter:
    """For one cache group. `columns` are its checkpoints' places in the header."""

    def __init__(self, group: int, tables: BlockTables, blocks: KVBlockLedger, columns: list[int]) -> None:
        self._group, self._tables, self._blocks, self._columns = group, tables, blocks, columns
        spec = tables.specs[group]
        self._sums = np.zeros((spec.num_blocks * spec.block_size, len(columns)), np.float16)

    def written(self, step: Step, req_indices: Ints, slots: Ints, keys: Hashes, sums: Floats) -> Iterator[CacheSpans]:
        """The spans that the step completed. Each array has an entry for each token. Call it after the ledger."""
        real = (slots >= 0) & (slots < len(self._sums))
        self._sums[slots[real]] = _as_float16(sums[real])
        last = np.flatnonzero((step.positions % SPAN_ROWS == SPAN_ROWS - 1) & (keys != 0))
        positions = step.positions[last, None] + np.arange(1 - SPAN_ROWS, 1)
        spans = self._tables.slots(self._group, req_indices[last, None], positions)
        if (whole := self._blocks.were_written(spans, positions).all(1)).any():
            yield self._pack(keys[last[whole]], self._blocks.hashes_of(spans[whole]), self._sums[spans[whole]])

    def loaded(self, rows: CacheRows, hashes: Words, sums: Floats, prefix_keys: PrefixKeys) -> Iterator[CacheSpans]:
        """`rows` are whole spans, a request at a time."""
        for own in np.split(np.arange(len(rows.slots)), np.flatnonzero(np.diff(rows.req_indices)) + 1):
            req, positions = self._tables.reqs[rows.req_indices[own[0]]], rows.positions[own]
            keys = prefix_keys.exact_keys(req, int(positions[-1]) + 1)[positions[SPAN_ROWS - 1 :: SPAN_ROWS]]
            spans = own.reshape(-1, SPAN_ROWS)
            keys *= (rows.slots[spans] >= 0).all(1)
            yield self._pack(keys, hashes[spans], _as_float16(sums[spans]), req, int(positions[0]))

    def _pack(self, keys: Hashes, hashes: Words, sums: Any, req: str | None = None, pos: int = 0) -> CacheSpans:
        """From [spans, rows, columns]. Each row's hash has an odd multiplier of its own, so that their order counts."""
        odd = np.arange(1, 2 * SPAN_ROWS, 2, dtype=np.uint32)[:, None]
        joined = (hashes.view(np.uint32) * odd).sum(1, dtype=np.uint32)
        parts = sums.astype(np.float32).reshape(len(keys), SPAN_SUMS, -1, len(self._columns)).sum(2)
        return CacheSpans(self._columns, pack(keys), pack(joined), pack(_as_float16(parts.swapaxes(1, 2))), req, pos)


def _as_float16(sums: Floats) -> Floats:
    """What is not finite stays so."""
    return np.asarray(np.where(np.isfinite(sums), sums.clip(-_LARGEST, _LARGEST), np.nan), np.float16)
