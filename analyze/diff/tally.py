"""What a diff covered, added up over its parts."""

from collections import Counter

import numpy as np

from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.phrases import count, faint_faults, listed, percent
from tapreport.tap.format.types import Matrix
from tapreport.tap.noise.precision import Precision
from tapreport.tap.noise.scales import tipping_hides

from .comparison import RunComparison
from .recording import Recording


class DiffTally:
    def __init__(self, good: Recording, bad: Recording) -> None:
        self._good, self._bad = good, bad
        self.covered = self._parts = self._pairs = self._unpaired = self._exact = 0
        self._differs = self._diverges = False
        self._compared: set[str] = set()  # checkpoints
        self._widest: list[Matrix] = []  # each row's widest difference
        self._other_layouts: dict[str, None] = {}
        self._unreadable: dict[int, str] = {}  # for each side, why the first such dump is

    def add(self, comparison: RunComparison) -> None:
        pairs, distance = comparison.pairs, comparison.distances.distance
        self._parts += 1
        self.covered += pairs.covered
        self._pairs += len(pairs.rows)
        self._unpaired += pairs.unpaired
        self._exact += int(comparison.distances.exact.any(1).sum())
        self._differs |= bool((distance > 0).any())
        self._diverges |= bool(comparison.divergences)
        self._compared.update(pairs.checkpoints[at].name for at in np.flatnonzero(comparison.compared.any(0)))
        if distance.size:
            sizes = np.fmax.reduce(np.where(np.isnan(comparison.detector.floor.error), np.nan, distance), 1)
            self._widest.append(np.nan_to_num(sizes, posinf=np.inf))
        self._other_layouts.update(dict.fromkeys(comparison.other_layouts))
        for side, vectors in enumerate(comparison.vectors):
            for why in vectors.unreadable.values():
                self._unreadable.setdefault(side, why)

    def rows(self) -> Coverage:
        if not self._compared:
            why = (
                "the two share no checkpoint"
                if self._pairs
                else "no recorded row has the same tokens before it in both"
            )
            if any(side.journal_steps and not len(side.all_rows) for side in (self._good, self._bad)):
                why = "`guard` keeps no fingerprints of a healthy step: record both runs at `light`"
            return Coverage("rows", False, reason=why)
        detail = f"{count(self.covered, 'row')} at {count(len(self._compared), 'checkpoint')}: "
        if self._differs:
            detail += f"the median row's widest difference is {percent(float(np.median(np.concatenate(self._widest))))}"
        else:
            detail += "all bit-identical"
        if self._exact:
            detail += f"; {self._exact:,} measured exactly, from dumps"
        if self._parts > 1:
            detail += f"; judged in {self._parts:,} parts, and a finding counts the rows of its own"
        return Coverage("rows", True, self.covered, detail=detail)

    def left_out(self, unpaired: str) -> list[Coverage]:
        """`unpaired` says why a row may have no partner."""
        good, bad, spots = self._good, self._bad, []
        if self._unpaired:
            spots.append(("unpaired", f"{count(self._unpaired, 'row')} of {bad.label}: {unpaired}"))
        seen = set(self._compared)
        for side in (bad, good) if seen else ():
            names = [each.name for each in side.shard_map.checkpoints if each.name not in seen]
            seen.update(names)
            parts = Counter(name.partition(".")[2] or name for name in names)
            if lone := [
                f"{part} ({n})" if n > 1 else part for part, n in parts.items() if part not in self._other_layouts
            ]:
                why = f"which {side.label} has, and the other lacks or holds in another form"
                spots.append(("checkpoints", f"{listed(lone, 12)}, {why}"))
        if self._other_layouts:
            why = "the two lay it out differently in every layer, and agree on what follows from it"
            spots.append(("checkpoints", f"{listed(self._other_layouts)}: {why}"))
        spots += [
            ("fingerprints", f"{count(side.journal_steps, 'step')} of {side.label} kept only as a journal")
            for side in (bad, good)
            if side.journal_steps
        ]
        spots += [("dumps", why) for _, why in sorted(self._unreadable.items())]
        spots += [
            ("runs", f"{side.source.path} also holds {listed(run.id for run in side.other_runs)}")
            for side in (bad, good)
            if side.other_runs
        ]
        spots += [("faint faults", reason) for reason in self._too_faint()]
        return [Coverage(name, False, reason=reason) for name, reason in dict.fromkeys(spots)]

    def _too_faint(self) -> list[str]:
        if self._diverges or not self._compared:
            return []
        headers = self._good.header, self._bad.header
        precision = Precision.of(*headers)
        faint = faint_faults(precision.dtype, all(each.level == "deep" for each in headers), precision.flips_routes)
        return faint + tipping_hides([each for each in self._bad.shard_map.checkpoints if each.name in self._compared])
