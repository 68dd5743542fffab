"""Reads back caches that number their rows in their own way, such as a sparse-attention indexer's."""

from typing import Any

from ..tap.capture import Capture
from ..tap.kernels.sources import TOKENS, Table
from .groups import Group
from .points import SideRow


class SideCaches:
    """Layers of one kind in one cache group share their slots, and so one launch."""

    def __init__(self, capture: Capture, rows: list[SideRow]) -> None:
        self._capture, self._rows = capture, rows
        self._reads: list[tuple[str, SideRow, Table]] = []

    def bind(self, groups: list[Group], names: dict[int, str]) -> list[Table]:
        """`names` are the modules' layer names, by `id`."""
        numbers = {name: number for number, group in enumerate(groups) for name in group.layer_names}
        alike: dict[tuple[int, type], list[SideRow]] = {}
        for row in self._rows:
            alike.setdefault((numbers[names[id(row.module)]], type(row.module)), []).append(row)
        self._reads = [(names[id(rows[0].module)], rows[0], self._table(rows)) for rows in alike.values()]
        return [table for _, _, table in self._reads]

    def let_go(self) -> None:
        self._reads = []

    def after_forward(self, state: Any) -> None:
        for layer, row, table in self._reads:
            slots = self._capture.note_index(f"slots:{layer}", state.attn_metadata[layer].slot_mapping)
            self._capture.take_table(table, row.written(slots), TOKENS)

    def _table(self, rows: list[SideRow]) -> Table:
        views = {row.checkpoint.name: row.view(row.module.kv_cache) for row in rows}
        return self._capture.table(views, {name: place for place, name in enumerate(views)})
