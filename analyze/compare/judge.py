"""Compares a decode row with the same row from a prefill replay, checkpoint by checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...tap.record import LOCAL, Uncovered
from ..findings import Coverage, Finding, Verdict
from ..glm53.record import layer_of
from ..phrases import agree_through, count, listed, percent
from .dump import Dump, load_dump
from .measure import Measure, measure
from .pairing import pair_rows, same_prefix

CAVEAT = "Prefill is a second opinion, not ground truth: either side can be wrong, and a fault in both does not show."


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    findings: list[Finding]
    rel: float
    rows: list[dict[str, Any]]
    checkpoints: list[Measure]
    not_compared: list[Uncovered]

    @property
    def checks(self) -> list[Coverage]:
        detail = f"{count(len(self.checkpoints), 'checkpoint')} of one row"
        ran = Coverage.of("compare", int(bool(self.checkpoints)), detail, "no checkpoint could be compared")
        skipped = [f"{each.what}: {each.why}" for each in self.not_compared]
        return [ran, *(Coverage("checkpoints", False, reason=reason) for reason in skipped)]


def compare_dumps(first: Path, second: Path, pos: int, reqs: list[str], rel: float) -> Comparison:
    a, b = load_dump(first), load_dump(second)
    i, j = pair_rows(a, b, pos, reqs)
    rows = [a.rows[i], b.rows[j]]
    where = {"step": a.step, "rank": a.rank, "req": rows[0]["req"], "other_req": rows[1]["req"], "pos": pos}
    if not same_prefix(*rows):
        message = (
            f"{listed(row['req'] for row in rows)} have different tokens up to position {pos}, so they may differ."
        )
        note = Finding("different_prefix", "note", "the rows are not the same computation", message, **where)
        return Comparison(Verdict.INCONCLUSIVE, [note], rel, rows, [], [])
    measures, skipped = _measure_all(a, i, b, j, rel)
    if not measures:
        note = Finding("nothing_compared", "note", "nothing to compare", "The dumps share no checkpoint.", **where)
        return Comparison(Verdict.INCONCLUSIVE, [note], rel, rows, [], skipped)
    if not any(each.above for each in measures):
        return Comparison(Verdict.CLEAN, [], rel, rows, measures, skipped)
    return Comparison(Verdict.FAULT, [_first_above(a, measures, rel, where)], rel, rows, measures, skipped)


def _measure_all(a: Dump, i: int, b: Dump, j: int, rel: float) -> tuple[list[Measure], list[Uncovered]]:
    measures, skipped = [], []
    for name in dict.fromkeys([*a.declared, *a.tensors, *b.declared, *b.tensors]):
        x, y = a.vector(name, i), b.vector(name, j)
        if x is None or y is None:
            holder = "neither dump has it" if x is y else f"only {(b if x is None else a).path.name} has it"
            skipped.append(Uncovered(name, f"{holder} for this row"))
        elif x.shape != y.shape or not len(x):
            skipped.append(Uncovered(name, f"{len(x)} elements against {len(y)}"))
        elif _different_parts(a, b, name):
            skipped.append(Uncovered(name, f"ranks {a.rank} and {b.rank} hold different parts of it"))
        else:
            measures.append(measure(name, x, y, rel))
    return measures, skipped


def _different_parts(a: Dump, b: Dump, name: str) -> bool:
    x, y = a.declared.get(name), b.declared.get(name)
    return bool(x and y and (x.shard != y.shard or (x.layout == LOCAL and a.rank != b.rank)))


def _first_above(a: Dump, measures: list[Measure], rel: float, where: dict[str, Any]) -> Finding:
    index, bad = next((index, each) for index, each in enumerate(measures) if each.above)
    last_good = measures[index - 1].checkpoint if index else None
    if bad.integer:
        how = f"differ in {bad.differing} of {bad.elements} entries"
    elif bad.nonfinite:
        how = f"hold {count(bad.nonfinite, 'NaN or infinite value')}"
    else:
        how = f"differ by {percent(min(bad.rel or 0, 1e4))}, above --rel {rel:g}"
    message = (
        f"The rows {agree_through(last_good)}{how}. "
        f"{sum(each.above for each in measures)} of {count(len(measures), 'checkpoint')} are above the threshold."
    )
    declared = a.declared.get(bad.checkpoint)
    return Finding(
        "dump_mismatch",
        "fault",
        f"the dumps first differ at {bad.checkpoint}",
        message,
        layer=declared.layer if declared else layer_of(bad.checkpoint),
        checkpoint=bad.checkpoint,
        last_good=last_good,
        evidence={"rel": bad.rel, "max_abs": bad.max_abs, "cosine": bad.cosine},
        **where,
    )
