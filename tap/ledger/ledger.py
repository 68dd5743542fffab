"""Keeps all groups' books, on the writer's thread, and turns what they show into events."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..events import Audit, Event, Tally
from ..mixing import Hashes
from ..prefixes import Prefixes
from ..record import Step
from ..rows import Batch
from .entry import Entry, Layout
from .pages import Pages
from .plans import short_plans
from .states import States
from .tables import Changes, Tables

Arrays = dict[str, NDArray[Any]]


class Ledger:
    """It must see every step from the one that brought its layout. After a gap, make a new one."""

    def __init__(self, layout: Layout) -> None:
        self._tables = tables = Tables(layout.policies, layout.seats)
        books = {g: (g, tables, layout.columns[g], layout.loads_pages) for g in layout.policies}
        self._pages = {g: Pages(*books[g]) for g, policy in layout.policies.items() if not policy.recurrent}
        self._states = {g: States(*books[g]) for g, policy in layout.policies.items() if policy.recurrent}
        self._said: dict[str, set[str]] = {}

    def step(self, step: Step, batch: Batch, entry: Entry, got: Arrays, keys: Hashes, prefixes: Prefixes) -> Audit:
        """`keys` has an entry for each token."""
        tally = Tally(waiting=entry.waiting)
        if prefixes.vague:
            keys = keys * np.array([req not in prefixes.vague for req in step.reqs])[step.owners]
        events = self._apply(entry.changes, step, is_snapshot=entry.layout is not None)
        hits = {a.req: prefixes.exact_keys(a.req, a.cached) for a in step.admitted if a.cached and a.req in step.reqs}
        events += self._compare_tables(step, batch, entry, got, tally)
        for group, pages in self._pages.items():
            slots, hashes = (got[f"{name}{group}"][: len(keys)] for name in ("slots", "written"))
            events += pages.write(step, batch.seats[step.owners], slots, keys, hashes, tally)
            for req, earlier in hits.items():  # after the writes: a hit may be on pages of this very step
                events += pages.check_hit(self._tables.seats[req], earlier, step, tally)
        for group, states in self._states.items():
            found, left = (got[f"{name}{group}"] for name in ("found", "left"))
            found, left = (hashes.reshape(len(step.reqs), -1, hashes.shape[1]) for hashes in (found, left))
            nth = (got["accepted"] - 1).clip(0, found.shape[1] - 1) if "accepted" in got else 0
            found = found[np.arange(len(found)), nth]
            events += states.check(step, batch, found, tally)
            for req, earlier in hits.items():
                events += states.check_hit(self._tables.seats[req], earlier, found[step.reqs.index(req)], step, tally)
            states.leave(step, batch, left, keys)
        events += self._audit(step.step, entry, got, tally)
        events += short_plans(step, got, tally)
        self._tables.ends[batch.seats] = batch.computed + batch.counts
        return Audit(step.step, tally, self._news(events))

    def aside(self, step: int, entry: Entry, got: Arrays) -> Audit:
        """A look taken between step `step` and the next."""
        tally = Tally(unaudited=entry.unaudited)
        return Audit(step, tally, self._news(self._audit(step, entry, got, tally)))

    def _audit(self, step: int, entry: Entry, got: Arrays, tally: Tally) -> list[Event]:
        audits = (self._pages[g].audit(rows, got[f"audited{g}"], step, tally) for g, rows in entry.audited.items())
        return [event for events in audits for event in events]

    def _news(self, events: Iterable[Event]) -> list[Event]:
        """A fault that persists is said once for each request."""
        news = []
        for event in events:
            if event.kind not in (said := self._said.setdefault(event.req, set())):
                said.add(event.kind)
                news.append(event)
        return news

    def _apply(self, changes: Changes, step: Step, is_snapshot: bool) -> list[Event]:
        tables = self._tables
        self._let_go(changes.released)
        for holding in changes.admitted:
            tables.admit(holding)
        events: list[Event] = []
        for seat, blocks in changes.grown:
            counts = {group: int(counts[seat]) for group, counts in tables.counts.items()}
            tables.grow(seat, blocks)
            events += self._assign(seat, counts, 0, step.step)
        new = {admission.req for admission in step.admitted}
        for seat, _, cached, _ in changes.admitted:
            firsts = {g: -(-cached // p.page) if p.recurrent else cached // p.page for g, p in tables.policies.items()}
            found = list(self._assign(seat, firsts, cached, step.step))
            # In a snapshot, older requests' unwritten blocks may be another's prefix hit.
            events += found if not is_snapshot or tables.reqs[seat] in new else []
        for seat, _, cached, _ in changes.admitted:  # last, as a hit may be on blocks that this step hands out
            for group, pages in self._pages.items():
                first, end = tables.firsts[group][seat], cached // tables.policies[group].page
                pages.share(tables.blocks[group][seat, first:end].astype(np.int64))
        for source, target in changes.copied:
            for pages in self._pages.values():
                pages.copy(source, target)
            for states in self._states.values():
                states.forget_blocks(target)
        return events

    def _let_go(self, seats: list[int]) -> None:
        tables = self._tables
        for group, pages in self._pages.items():
            for seat, first, end in tables.slide(group):
                pages.release(tables.blocks[group][seat, first:end].astype(np.int64))
        for seat in seats:
            for group, pages in self._pages.items():
                pages.release(tables.held(group, seat))
            for states in self._states.values():
                states.forget_seat(seat)
            self._said.pop(tables.reqs[seat], None)
            tables.release(seat)

    def _assign(self, seat: int, firsts: dict[int, int], cached: int, step: int) -> Iterator[Event]:
        counts = self._tables.counts
        for group, pages in self._pages.items():
            if firsts[group] < counts[group][seat]:
                yield from pages.assign(seat, firsts[group], int(counts[group][seat]), cached, step)
        for group, states in self._states.items():
            states.forget_blocks(self._tables.blocks[group][seat, firsts[group] : counts[group][seat]].astype(np.int64))

    def _compare_tables(self, step: Step, batch: Batch, entry: Entry, got: Arrays, tally: Tally) -> Iterator[Event]:
        """The block tables that attention was given, against the scheduler's."""
        tables, seats = self._tables, batch.seats
        for group, start in entry.table_starts.items():
            policy, given = tables.policies[group], got[f"table{group}"]
            columns, parts = np.divmod(np.arange(given.shape[1]), policy.split)
            columns += start
            blocks = tables.blocks[group][seats, start : start + given.shape[1] // policy.split]
            if policy.split > 1:
                blocks = blocks.repeat(policy.split, 1)
            live = (columns >= tables.firsts[group][seats, None]) & (columns < tables.counts[group][seats, None])
            live &= blocks > 0
            wrong = live & (given != blocks * policy.split + parts.astype(np.int32))
            tally.tables += int(np.count_nonzero(live))
            for request in np.flatnonzero(wrong.any(1)).tolist():
                i = wrong[request].argmax()
                detail = {"block": int(given[request, i]) // policy.split, "expected": int(blocks[request, i])}
                yield Event(
                    "stale_block_table", step.reqs[request], int(columns[i]) * policy.page, step.step, detail=detail
                )
