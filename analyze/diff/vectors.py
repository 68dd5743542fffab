"""Full vectors from a recording's dumps. torch is imported only if one is opened."""

from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tapreport.analyze.result.errors import InputError
from tapreport.tap.format.types import Flags, Floats, Ints
from tapreport.tap.noise.distance import Distances, relative

from .align import Alignment
from .measure import good_norms
from .recording import Recording

if TYPE_CHECKING:
    from tapreport.analyze.reader.dump import Dump

_OPEN_STEPS = 4


class Vectors:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._open = lru_cache(_OPEN_STEPS * len(recording.run.segments))(self._load)
        self.unreadable: dict[Path, str] = {}

    def dumped(self, rows: Ints) -> Flags:
        """Whether each row's step has a dump, which may still lack the row."""
        return np.isin(self._recording.rows["step"][rows], [step for step, _ in self._recording.dumps])

    def get(self, rows: Ints, name: str) -> Floats | None:
        """[rows, unsharded width], for rows of one step and view. None unless the dumps hold all of it."""
        recording, shards = self._recording, []
        step, keys = int(recording.rows["step"][rows[0]]), recording.rows["own_key"][rows].tolist()
        wanted = [(recording.req_of(row), f"{key:016x}") for row, key in zip(rows, keys, strict=True)]
        if (recording.cells(rows, [name])["parts"] > 1).any():
            return None
        for rank, _ in recording.shard_owners(rows[0], name):
            dump, index = self._open(recording.dumps.get((step, rank)))
            if dump is None or not all(each in index for each in wanted):
                return None
            if (shard := dump.matrix(name, [index[each] for each in wanted])) is None:
                return None
            shards.append(shard)
        sharded = recording.shard_map.checkpoints[recording.shard_map.indices[name]].shards > 1
        return np.concatenate(shards if sharded else shards[:1], 1) if shards else None

    def _load(self, path: Path | None) -> tuple["Dump | None", dict[tuple[str, object], int]]:
        if path is None or path in self.unreadable:
            return None, {}
        from tapreport.analyze.reader.dump import load_dump

        try:
            dump = load_dump(path)
        except InputError as error:
            self.unreadable[path] = str(error)
            return None, {}
        return dump, {(row["req"], row.get("key")): at for at, row in enumerate(dump.rows)}


def sharpen(distances: Distances, pairs: Alignment, good: Vectors, bad: Vectors) -> None:
    """Replaces estimates with exact figures, wherever both runs dumped a row."""
    groups, usual = defaultdict(list), good_norms(pairs)
    differs = (distances.distance > 0).any(1)
    for pair in np.flatnonzero(good.dumped(pairs.good_rows) & bad.dumped(pairs.bad_rows) & differs).tolist():
        own, other = pairs.rows[pair], pairs.good.rows[pairs.good_rows[pair]]
        # Rows with and without logits go apart, as a dump gives a checkpoint for all of a group or for none.
        compared = np.isnan(distances.distance[pair]).tobytes()
        groups[own["step"], own["rank"], own["req"], other["step"], other["rank"], other["req"], compared].append(pair)
    for _, members in sorted(groups.items()):
        group = np.array(members)
        for checkpoint_index, checkpoint in enumerate(pairs.checkpoints):
            estimates = distances.distance[group, checkpoint_index]
            if checkpoint.discrete or not (estimates > 0).any() or not np.isfinite(estimates).all():
                continue
            a, b = good.get(pairs.good_rows[group], checkpoint.name), bad.get(pairs.bad_rows[group], checkpoint.name)
            if a is not None and b is not None and a.shape == b.shape:
                a, b = (np.nan_to_num(each, nan=0, posinf=0, neginf=0) for each in (a, b))
                error, *norms = (np.linalg.norm(each, axis=1) for each in (b - a, a, b))
                figures = relative(error, norms[0], norms[1], usual[checkpoint_index])
                distances.distance[group, checkpoint_index], distances.growth[group, checkpoint_index] = figures
                distances.exact[group, checkpoint_index] = True
