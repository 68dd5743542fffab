"""Compares a decode row with the same row from a prefill replay, checkpoint by checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tapreport.analyze.reader.dump import Dump, load_dump
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import agree_through, count, listed, percent
from tapreport.analyze.result.result import Result
from tapreport.tap.format.records import LOCAL, Uncovered
from tapreport.tap.noise import limits

from .measure import Measure, measure
from .pairing import pair_rows, same_prefix
from .rounding import against_noise, precision_of
from .rows import RowPair
from .summary import comparison_result


def compare_dumps(first: Path, second: Path, pos: int, reqs: list[str], rel: float | None) -> Result:
    a, b = load_dump(first), load_dump(second)
    precision = precision_of(a, b) if rel is None else None
    rel = limits.DEFAULT_REL if rel is None and precision is None else rel
    i, j = pair_rows(a, b, pos, reqs)
    rows = [a.rows[i], b.rows[j]]
    where = {"step": a.step, "rank": a.rank, "req": rows[0]["req"], "other_req": rows[1]["req"], "pos": pos}
    if not same_prefix(*rows):
        message = (
            f"{listed(row['req'] for row in rows)} have different tokens up to position {pos}, so they may differ."
        )
        note = Finding(
            "different_prefix", "note", "the rows are not the same computation", message, missing_evidence=True, **where
        )
        return comparison_result([note], rel, rows, [], [])
    measures, skipped = _measure_all(a, i, b, j, rel or 0)
    if not measures:
        note = Finding(
            "nothing_compared",
            "note",
            "nothing to compare",
            "The dumps share no checkpoint.",
            missing_evidence=True,
            **where,
        )
        return comparison_result([note], rel, rows, [], skipped)
    chosen, certain = RowPair(a, i, b, j), True
    if precision:
        measures, certain = against_noise(chosen, measures, pos, precision)
    if (index := next((index for index, each in enumerate(measures) if each.above), None)) is None:
        return comparison_result([], rel, rows, measures, skipped)
    finding = _mismatch(chosen, measures, index, rel, where)
    if not certain:
        return comparison_result([_undecided(finding)], rel, rows, measures, skipped)
    return comparison_result([finding], rel, rows, measures, skipped)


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
            measures.append(measure(RowPair(a, i, b, j).checkpoint(name), x, y, rel))
    return measures, skipped


def _different_parts(a: Dump, b: Dump, name: str) -> bool:
    x, y = a.declared.get(name), b.declared.get(name)
    return bool(x and y and (x.shard != y.shard or (x.layout == LOCAL and a.rank != b.rank)))


def _mismatch(rows: RowPair, measures: list[Measure], index: int, rel: float | None, where: dict[str, Any]) -> Finding:
    bad, last_good = measures[index], measures[index - 1].checkpoint if index else None
    if bad.integer:
        how = f"differ in {bad.differing} of {bad.elements} entries"
    elif bad.nonfinite:
        how = f"hold {count(bad.nonfinite, 'NaN or infinite value')}"
    else:
        bound = f", above --rel {rel:g}" if bad.noise is None else f" (rounding here is {percent(bad.noise)})"
        how = f"differ by {percent(min(bad.rel or 0, 1e4))}{bound}"
    pattern = rows.pattern(bad)
    sentences = [
        f"The rows {agree_through(last_good)}{how}.",
        pattern and not bad.nonfinite and pattern.sentence,
        f"{sum(each.above for each in measures)} of {count(len(measures), 'checkpoint')} are above the threshold.",
    ]
    evidence = {"rel": bad.rel, "max_abs": bad.max_abs, "cosine": bad.cosine, "noise": bad.noise}
    return Finding(
        "dump_mismatch",
        "fault",
        f"the dumps first differ at {bad.checkpoint}",
        " ".join(each for each in sentences if each),
        layer=rows.checkpoint(bad.checkpoint).layer,
        checkpoint=bad.checkpoint,
        last_good=last_good,
        evidence=evidence | {"pattern": pattern and {"name": pattern.name, **pattern.facts}},
        **where,
    )


def _undecided(finding: Finding) -> Finding:
    return replace(
        finding,
        severity="note",
        message=f"{finding.message} Rounding alone does that to a row now and then, and one row cannot settle it.",
        next="judge many rows with `tapreport probe` or `tapreport diff`, or set a threshold with --rel",
        missing_evidence=True,
    )
