"""The ledger's hand on the engine's thread: it reads caches back, and chooses which old rows to read again."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..capture import CLOSING_BUDGETS, MOST_TABLE_ENTRIES, Capture, Limits
from ..kernels.sources import STATES, TOKENS, Table
from ..record import Ints
from ..rows import Batch
from .entry import Column, Entry, Layout
from .tables import Blocks, Holding, Policy, Rows, Tables

_TOUR_STEPS = 16


@dataclass(frozen=True)
class Cache:
    """One cache group. A recurrent view's page is 1, or one window on the block for each state that it holds."""

    views: dict[str, Tensor]  # by checkpoint: [blocks, page, outer, inner]
    policy: Policy | None  # None: its rows get fingerprints, and no books are kept


class Auditor:
    """A step is `close_rows`, the scheduler's changes, `before_forward`, `after_forward`, then `entry`."""

    def __init__(self, capture: Capture, limits: Limits, budget: int) -> None:
        self._capture, self._limits, self._budget = capture, limits, budget
        self._reads: dict[int, list[Table]] = {}
        self._layout = Layout({}, {}, limits.requests, False)
        self._tables = Tables({}, limits.requests)
        self._entry = Entry()
        self._paged: dict[int, tuple[int, int]] = {}  # for each paged group, the most rows in an audit and a closing
        self._tours: dict[int, deque[tuple[Rows, int]]] = {}  # each stop: its rows, and how many it leaves out
        self._cursors: dict[int, tuple[int, int]] = {}
        self._states: dict[int, list[tuple[Table, Tensor]]] = {}
        self._undelivered = False
        self._out_of_step = True  # whether the ledger needs a snapshot

    def start_again(self) -> None:
        """The writer's thread calls this when its books can no longer be trusted."""
        self._out_of_step = True

    def bind(self, caches: dict[int, Cache], loads_pages: bool = False) -> list[Table]:
        """Call it again whenever the caches move. What they held is then forgotten, but not who holds which block."""
        self._reads = {group: self._describe(cache.views) for group, cache in caches.items()}
        policies = {group: cache.policy for group, cache in caches.items() if cache.policy}
        columns = {group: _columns(caches[group], self._reads[group]) for group in policies}
        self._layout = Layout(policies, columns, self._limits.requests, loads_pages)
        if policies.keys() != self._tables.policies.keys():
            self._tables = Tables(policies, self._limits.requests)
        self._tables.policies = policies
        paged = [group for group, policy in policies.items() if not policy.recurrent]
        self._paged = {group: self._most_rows(caches[group], len(paged)) for group in paged}
        self._tours = {group: deque() for group in paged}
        self._out_of_step = True
        return [table for tables in self._reads.values() for table in tables]

    def let_go(self) -> None:
        """The caches' memory may be unmapped or freed from now on, until the next `bind`."""
        self._reads, self._states, self._out_of_step = {}, {}, True

    def close_rows(self, reqs: Iterable[str] | None) -> Entry | None:
        """A last look at the rows of requests that have ended (None: all) and those that have left a window.

        It must come before the engine touches the cache again. The result goes with a parcel of its own.
        """
        tables = self._tables
        blind = self._out_of_step or self._undelivered
        leaving = [tables.seats[req] for req in (tables.seats if reqs is None else reqs) if req in tables.seats]
        if not leaving and not tables.slides:
            return None
        aside = Entry()
        for group, (_, most) in self._paged.items():
            page = tables.policies[group].page
            spans = [(seat, first * page, (end - first) * page) for seat, first, end in tables.slide(group)]
            if leaving:
                starts, lengths = tables.spans(group)
                spans += [(seat, starts[seat], lengths[seat]) for seat in leaving]
            if spans:
                self._close(group, np.array(spans), 0 if blind else most, aside)
        for seat in leaving:
            self._release(seat)
        return aside if aside.audited or aside.unaudited else None

    def admit(self, holding: Holding) -> None:
        for seat in {self._tables.seats.get(holding.req), holding.seat if self._tables.reqs[holding.seat] else None}:
            if seat is not None:  # a streamed prompt is admitted again without having ended
                self._release(seat)
        self._tables.admit(holding)
        self._entry.changes.admitted.append(holding)

    def grow(self, req: str, blocks: Blocks) -> None:
        if (seat := self._tables.seats.get(req)) is not None:
            self._tables.grow(seat, blocks)
            self._entry.changes.grown.append((seat, blocks))

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        self._entry.changes.copied += pairs

    def before_forward(self, batch: Batch, tables: Sequence[Tensor], seq_lens: Tensor) -> None:
        """Hashes the recurrent states that the step is about to read. `tables` are the device's block tables."""
        self._states = {}
        for group, policy in self._layout.policies.items():
            if policy.recurrent:
                self._states[group] = self._find_states(group, tables[group][: len(batch.reqs)], seq_lens)
                self._capture.note_hashes(f"found{group}", self._states[group])

    def after_forward(self, batch: Batch, tables: Sequence[Tensor], slots: dict[int, Tensor]) -> None:
        """`slots` are int64 and contiguous, for each group that has them."""
        capture = self._capture
        for group in self._layout.policies:
            self._note_table(group, batch, tables[group])
        for group, reads in self._states.items():
            for table, index in reads:
                capture.take_table(table, index, STATES)
            capture.note_hashes(f"left{group}", reads)
        for group, index in slots.items():
            for table in self._reads.get(group, ()):
                capture.take_table(table, index, TOKENS)
            if group in self._paged:
                capture.note_hashes(f"written{group}", [(table, index) for table in self._reads[group]])
                self._audit(group)

    def open_step(self) -> None:
        if self._undelivered:  # the ledger missed a step, and a snapshot will replace the changes
            self._entry, self._out_of_step = Entry(), True
        self._undelivered = True

    def begin(self, batch: Batch) -> None:
        self._tables.ends[batch.seats] = batch.computed

    def close_step(self, batch: Batch, delivered: bool) -> Entry | None:
        entry, self._entry = self._entry, Entry()
        if delivered and self._out_of_step:
            self._out_of_step = False
            entry.layout, entry.changes = self._layout, self._tables.snapshot()
        self._undelivered = not delivered
        self._tables.ends[batch.seats] = batch.computed + batch.counts
        return entry if self._layout.policies else None

    def _release(self, seat: int) -> None:
        self._tables.release(seat)
        self._entry.changes.released.append(seat)

    def _describe(self, views: dict[str, Tensor]) -> list[Table]:
        places = {name: place for place, name in enumerate(views)}
        alike: dict[object, dict[str, Tensor]] = {}
        for name, view in views.items():
            alike.setdefault((view.dtype, view.shape[1]), {})[name] = view
        return [self._capture.table(some, places) for some in alike.values()]

    def _most_rows(self, cache: Cache, groups: int) -> tuple[int, int]:
        row_bytes = sum(view.shape[2] * view.shape[3] * view.element_size() for view in cache.views.values())
        room = self._capture.audit_room // groups // (4 * len(cache.views))
        wanted = -(-self._budget // (groups * row_bytes))
        return min(wanted, room), min(wanted * CLOSING_BUDGETS, room)

    def _close(self, group: int, spans: Ints, most: int, aside: Entry) -> None:
        seats, starts, lengths = spans.T
        total = int(lengths.sum())
        rows = self._rows(group, seats, starts, lengths, np.arange(min(total, most)))
        aside.unaudited += total - min(total, most)
        if len(rows.slots):
            if not aside.audited:
                self._capture.begin_aside()
            self._hash(group, rows, aside)

    def _audit(self, group: int) -> None:
        """Goes round the live rows, on from where the last step stopped."""
        if not self._tours[group]:
            self._plan_tour(group)
        if tour := self._tours[group]:
            rows, waiting = tour.popleft()
            self._entry.waiting += waiting
            self._hash(group, rows, self._entry)
        else:
            self._entry.waiting += int(self._tables.spans(group)[1].sum())

    def _plan_tour(self, group: int) -> None:
        """Chooses rows for several steps at once. The ledger passes over those that are let go meanwhile."""
        starts, lengths = self._tables.spans(group)
        total = int(lengths.sum())
        if not (each := min(total, self._paged[group][0])):
            return
        steps = min(total // each, _TOUR_STEPS)
        seat, position = self._cursors.get(group, (0, 0))
        first = lengths[:seat].sum() + min(max(position - starts[seat], 0), lengths[seat])
        rows = self._rows(group, None, starts, lengths, (first + np.arange(steps * each)) % total)
        self._cursors[group] = rows.seats[-1], rows.positions[-1] + 1
        stops = zip(*(column.reshape(steps, each) for column in rows), strict=True)
        self._tours[group].extend((Rows(*stop), total - each) for stop in stops)

    def _rows(self, group: int, seats: Ints | None, starts: Ints, lengths: Ints, chosen: Ints) -> Rows:
        """Rows number `chosen` of some spans, laid end to end. Without `seats`, each seat has one span."""
        ends = lengths.cumsum()
        spans = ends.searchsorted(chosen, "right")
        owners, positions = spans if seats is None else seats[spans], (starts + lengths - ends)[spans] + chosen
        return Rows(owners, positions, self._tables.slots(group, owners, positions))

    def _hash(self, group: int, rows: Rows, entry: Entry) -> None:
        index = self._capture.upload(rows.slots)
        self._capture.note_hashes(f"audited{group}", [(table, index) for table in self._reads[group]])
        entry.audited[group] = rows

    def _find_states(self, group: int, table: Tensor, seq_lens: Tensor) -> list[tuple[Table, Tensor]]:
        """With drafts, a request has a state for each: in the blocks that follow, or as windows on the first."""
        policy, states = self._layout.policies[group], self._limits.decode_tokens
        nth = torch.arange(states, device=table.device)
        if policy.moves:  # only the device knows how many drafts were accepted
            columns = (seq_lens[: len(table), None] - 1) // policy.page + nth
            blocks = table.gather(1, columns.clamp_(0, table.shape[1] - 1)).long()
        else:
            blocks = table[:, :states].long().contiguous()
        return [
            (read, blocks if read.sources[0].page == 1 else blocks[:, :1] * states + nth) for read in self._reads[group]
        ]

    def _note_table(self, group: int, batch: Batch, table: Tensor) -> None:
        """Tables too wide for one step are taken a strip at a time."""
        split, reqs = self._layout.policies[group].split, len(batch.reqs)
        used = self._tables.widest(group)
        width = min(used, max(MOST_TABLE_ENTRIES // (len(self._layout.policies) * reqs * split), 1))
        start = min(int(batch.computed[0]) % -(-used // width) * width, used - width) if width < used else 0
        strip = table.as_strided((reqs, width * split), table.stride(), table.storage_offset() + start * split)
        self._capture.note(f"table{group}", strip)
        self._entry.table_starts[group] = start


def _columns(cache: Cache, reads: list[Table]) -> list[Column]:
    sources = sorted((source for table in reads for source in table.sources), key=lambda source: source.place)
    return [Column(name, s.first, s.outer * s.inner) for name, s in zip(cache.views, sources, strict=True)]
