"""Has recurrent states hashed before and after each forward pass, within a budget.

One request's states can outweigh the whole budget. So a few elements of every state are always read, which shows one
that is swapped, rolled back or cleared, and whole states are read in turn.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tapreport.tap.format.types import Ints
from tapreport.tap.kernels.descs import ROW_MAP_HEAD, STATES, DescTable
from tapreport.tap.messages.block_tables import CacheGroupSpec
from tapreport.tap.messages.ring import TensorSlot
from tapreport.tap.messages.step import Batch

from .step_buffer import CacheLayer, Limits, StepBuffer

_SAMPLED_ELEMENTS = 16  # about so many of each state are re-checked in every step
_Cells = tuple[Ints, Ints]  # each one's layer, and its row
_Launches = list[tuple[DescTable, Tensor]]  # each with its cells


class StateReader:
    """For all recurrent groups at once. An entry is one of a request's states: it has one more for each draft."""

    def __init__(
        self,
        buffer: StepBuffer,
        limits: Limits,
        groups: dict[int, tuple[CacheGroupSpec, dict[str, Tensor]]],
        budget: int,
    ) -> None:
        self._buffer, self._states, self._room = buffer, limits.decode_query_len, budget // 2  # before, and after
        self._specs = {group: spec for group, (spec, _) in groups.items()}
        named = [(row, *item) for row, (_, views) in enumerate(groups.values()) for item in views.items()]
        layers = [CacheLayer(name, view, column, row) for column, (row, name, view) in enumerate(named)]
        samples = [
            CacheLayer(None, _sample(each.view), len(layers) + each.hash_column, each.index_row) for each in layers
        ]
        self.whole, self.samples = buffer.describe_caches(layers), buffer.describe_caches(samples)
        self._sizes = np.array([desc.width * table.dtype.itemsize for table in self.whole for desc in table.descs])
        # What each request's last step read whole after its forward pass.
        self._was_read = np.zeros((limits.max_num_reqs, self._states, len(layers)), bool)
        self._next_layer = self._next_entry = 0
        self._indices: dict[bool, Tensor] = {}
        self._after: tuple[TensorSlot, _Launches, _Launches] | None = None

    def before_forward(
        self, batch: Batch, tables: Sequence[Tensor], seq_lens: Tensor, hits: list[int]
    ) -> tuple[TensorSlot, TensorSlot]:
        """Returns the hashes from before and after, as `AuditInputs.states` has them. `hits` are request indices."""
        buffer, reqs, layers = self._buffer, len(batch.reqs), len(self._sizes)
        self._after, self._indices = None, self._find_states(tables, seq_lens[:reqs], reqs)
        before, after = buffer.claim_zeros(2, (reqs * self._states, 2 * layers))
        owed, due = self._owed(batch, hits), self._due(batch)
        self._was_read[batch.req_indices] = False
        self._was_read[batch.req_indices[due[1] // self._states], due[1] % self._states, due[0]] = True

        places, entries = np.full(reqs * self._states, -1), buffer.row_map[ROW_MAP_HEAD:, STATES]
        places[entries[entries >= 0]] = np.flatnonzero(entries >= 0)
        has_row = places[due[1]] >= 0
        to_hash, to_fingerprint = (due[0][~has_row], due[1][~has_row]), (due[0][has_row], places[due[1][has_row]])
        first, hashed, fingerprinted = self._upload(owed, to_hash, to_fingerprint)
        self._hash(before, first)
        self._after = after, hashed, fingerprinted
        return before, after

    def after_forward(self) -> None:
        """The ledger takes a fingerprinted state's hash from its fingerprint."""
        if self._after is not None:
            (slot, hashed, fingerprinted), self._after = self._after, None
            self._hash(slot, hashed)
            for table, cells in fingerprinted:
                self._buffer.fingerprint_cache(table, self._index_for(table), STATES, cells)

    def _hash(self, slot: TensorSlot, whole: _Launches) -> None:
        for table, cells in [*((table, None) for table in self.samples), *whole]:
            self._buffer.hash_into(slot, table, self._index_for(table), cells)

    def _owed(self, batch: Batch, hits: list[int]) -> _Cells:
        """What can be compared whole: what was read when it was written, and perhaps the state of a prefix hit."""
        is_hit = np.isin(batch.req_indices, hits) if hits else np.zeros(len(batch.reqs), bool)
        was_read = self._was_read[batch.req_indices]
        was_read[is_hit] = False
        entries, layers = np.divmod(np.flatnonzero(was_read), len(self._sizes))
        if hits:
            firsts, every = np.flatnonzero(is_hit) * self._states, np.arange(len(self._sizes))
            layers, entries = (
                np.append(layers, np.tile(every, len(firsts))),
                np.append(entries, firsts.repeat(len(every))),
            )
        count = self._affordable(layers)
        return layers[:count], entries[:count]

    def _due(self, batch: Batch) -> _Cells:
        """It goes on from the last step's, one layer of the whole batch after another, so that twins are read alike."""
        entries = np.flatnonzero(np.arange(self._states) < np.maximum(batch.num_logits, 1)[:, None])
        cells = len(entries) * len(self._sizes)
        first = self._next_layer * len(entries) + min(self._next_entry, len(entries) - 1)
        layers, nth = np.divmod(
            (first + np.arange(min(cells, self._room // self._sizes.min() + 1))) % cells, len(entries)
        )
        count = self._affordable(layers)
        self._next_layer, self._next_entry = divmod((first + count) % cells, len(entries))
        return layers[:count], entries[nth[:count]]

    def _affordable(self, layers: Ints) -> int:
        """How many of these states fit the budget. One always does, unless there is no budget at all."""
        return max(int(self._sizes[layers].cumsum().searchsorted(self._room, "right")), min(self._room, 1))

    def _upload(self, *lists: _Cells) -> list[_Launches]:
        """All of a step's cells go to the device in one copy."""
        parts = [list(self._by_table(*cells)) for cells in lists]
        if not (arrays := [cells for part in parts for _, cells in part]):
            return [[] for _ in lists]
        uploaded = iter(torch.split(self._buffer.upload(np.concatenate(arrays)), [len(cells) for cells in arrays]))
        return [[(table, next(uploaded)) for table, _ in part] for part in parts]

    def _by_table(self, layers: Ints, rows: Ints) -> Iterator[tuple[DescTable, Ints]]:
        for table in self.whole if len(layers) else ():
            if (own := (layers >= 0) & (layers < len(table.descs))).any():
                yield table, rows[own] * len(table.descs) + layers[own]
            layers = layers - len(table.descs)

    def _index_for(self, table: DescTable) -> Tensor:
        return self._indices[table.descs[0].block_size > 1]

    def _find_states(self, tables: Sequence[Tensor], seq_lens: Tensor, reqs: int) -> dict[bool, Tensor]:
        """[groups, entries]. With drafts, a request's states lie in consecutive blocks, or as windows on the first."""
        states, found = self._states, []
        nth = torch.arange(states, device=seq_lens.device) if states > 1 else 0
        columns: dict[tuple[int, int], Tensor] = {}
        for group, spec in self._specs.items():
            table = tables[group][:reqs]
            if spec.moves:  # only the device knows how many drafts were accepted
                if (key := (spec.block_size, table.shape[1])) not in columns:
                    last = (seq_lens[:, None] - 1) // spec.block_size
                    columns[key] = (last + nth if states > 1 else last).clamp_(0, key[1] - 1).long()
                table = table.gather(1, columns[key])
            found.append(table[:, :states])
        blocks = torch.stack(found).long()
        windows = blocks[..., :1] * states + nth if states > 1 else blocks
        return {False: blocks.flatten(1), True: windows.flatten(1)}


def _sample(view: Tensor) -> Tensor:
    """Evenly spread elements of each state. An odd step does not land on the same element of every head."""
    outer, inner = view.shape[2:]
    return view[..., :: inner * outer // _SAMPLED_ELEMENTS | 1]
