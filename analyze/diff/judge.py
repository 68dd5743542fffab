"""Judges one recording against another."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tapreport.analyze.result.finding import Coverage, Finding, by_severity
from tapreport.analyze.result.phrases import count, faint_faults, listed, percent
from tapreport.analyze.result.timelines import Decode

from .comparison import RunComparison
from .logprobs import LogprobDiff
from .recording import Recording
from .sampler import SamplerDiff
from .settings import Setting, differing_settings, quantization
from .wording import divergence_finding, flip_notes, located


@dataclass(frozen=True)
class Diff:
    comparison: RunComparison
    findings: list[Finding]  # faults first, the likeliest root cause at the head
    checks: list[Coverage]
    settings: list[Setting]
    decode: Decode | None
    logprob_diff: LogprobDiff
    caveat: str = ""  # what the headline adds if it is clean

    @classmethod
    def of(cls, comparison: RunComparison, kind: str, decode: Decode | None, unpaired: str) -> Self:
        """`kind` is that of a divergence's finding, and `unpaired` says why a row may have no partner."""
        good, bad = comparison.pairs.good, comparison.pairs.bad
        sampler = SamplerDiff(comparison, kind, decode)
        findings = [
            sampler.with_first_difference(divergence_finding(comparison, each, kind)) for each in comparison.divergences
        ]
        findings = sorted(findings + sampler.findings(), key=lambda finding: finding.pos or 0)
        findings += [*flip_notes(comparison), *_both_nonfinite(comparison), *_own_notes(bad), *_own_notes(good)]
        logprobs, settings = LogprobDiff.of(comparison, sampler.moved), differing_settings(good.header, bad.header)
        checks = [_compared(comparison), logprobs.coverage(), *_left_out(comparison, unpaired), *_too_faint(comparison)]
        result = cls(comparison, by_severity(findings), checks, settings, decode, logprobs)
        kinds = [quantization(side.header) or "no quantization" for side in (bad, good)]
        if kinds[0] == kinds[1]:
            return result
        why = f"Quantizing looks like a fault, and {bad.label} has {kinds[0]} where {good.label} has {kinds[1]}."
        advice = "`tapreport diff --max-logprob-diff X` judges them by their logprobs"
        note = Finding("quantised", "note", "the two are not quantized alike", why, next=advice, missing_evidence=True)
        return result.with_findings([note, *(doubted(finding, why) for finding in result.findings)])

    def with_findings(self, findings: list[Finding]) -> Self:
        return replace(self, findings=by_severity(findings))


def doubted(finding: Finding, why: str) -> Finding:
    """A fault that has an innocent explanation leaves the verdict open. Non-finite values have none."""
    if finding.severity != "fault" or np.isinf(finding.evidence.get("distance", 0)) or finding.kind == "token_mismatch":
        return finding
    return replace(finding, severity="note", message=f"{finding.message} {why}", missing_evidence=True)


def _compared(comparison: RunComparison) -> Coverage:
    pairs, compared, distance = comparison.pairs, comparison.compared, comparison.distances.distance
    if not compared.any():
        why = (
            "the two share no checkpoint"
            if len(pairs.rows)
            else "no recorded row has the same tokens before it in both"
        )
        return Coverage("rows", False, reason=why)
    detail = f"{count(pairs.covered, 'row')} at {count(int(compared.any(0).sum()), 'checkpoint')}: "
    sizes = np.fmax.reduce(np.where(np.isnan(comparison.detector.floor.error), np.nan, distance), 1)
    if not (distance > 0).any():
        detail += "all bit-identical"
    else:
        detail += (
            f"the median row's widest difference is {percent(float(np.median(np.nan_to_num(sizes, posinf=np.inf))))}"
        )
    if exact := int(comparison.distances.exact.any(1).sum()):
        detail += f"; {exact:,} measured exactly, from dumps"
    return Coverage("rows", True, pairs.covered, detail=detail)


def _left_out(comparison: RunComparison, unpaired: str) -> list[Coverage]:
    pairs, spots = comparison.pairs, []
    good, bad = pairs.good, pairs.bad
    if pairs.unpaired:
        spots.append(("unpaired", f"{count(pairs.unpaired, 'row')} of {bad.label}: {unpaired}"))
    seen = {pairs.checkpoints[at].name for at in np.flatnonzero(comparison.compared.any(0))}
    for side in (bad, good) if seen else ():
        names = [each.name for each in side.shard_map.checkpoints if each.name not in seen]
        seen.update(names)
        parts = Counter(name.partition(".")[2] or name for name in names)
        if lone := [
            f"{part} ({n})" if n > 1 else part for part, n in parts.items() if part not in comparison.other_layouts
        ]:
            why = f"which {side.label} has, and the other lacks or holds in another form"
            spots.append(("checkpoints", f"{listed(lone, 12)}, {why}"))
    if comparison.other_layouts:
        why = "the two lay it out differently in every layer, and agree on what follows from it"
        spots.append(("checkpoints", f"{listed(comparison.other_layouts)}: {why}"))
    spots += [("dumps", why) for vectors in comparison.vectors for why in list(vectors.unreadable.values())[:1]]
    spots += [
        ("runs", f"{side.source.path} also holds {listed(run.id for run in side.other_runs)}")
        for side in (bad, good)
        if side.other_runs
    ]
    return [Coverage(name, False, reason=reason) for name, reason in dict.fromkeys(spots)]


def _too_faint(comparison: RunComparison) -> list[Coverage]:
    precision, sides = comparison.precision, (comparison.pairs.good, comparison.pairs.bad)
    if comparison.divergences or not comparison.compared.any():
        return []
    reasons = faint_faults(precision.dtype, all(side.header.level == "deep" for side in sides), precision.flips_routes)
    return [Coverage("faint faults", False, reason=reason) for reason in reasons]


def _both_nonfinite(comparison: RunComparison) -> list[Finding]:
    """Rows that are non-finite in both runs agree, but are still wrong."""
    pairs = comparison.pairs
    for checkpoint_index, checkpoint in enumerate(pairs.checkpoints):
        broken = pairs.bad.cells["nonfinite"][pairs.bad_rows, pairs.bad.shard_map.indices[checkpoint.name]] > 0
        if len(
            rows := np.flatnonzero(
                broken & np.isfinite(comparison.distances.distance[:, checkpoint_index]) & ~comparison.downstream
            )
        ):
            message = "Both hold NaN or infinite values there. Check the weights with `tapreport weights scan`."
            where = located(comparison, int(rows[0]), checkpoint)
            title = f"both are non-finite at {checkpoint.name}"
            return [Finding("nonfinite_in_both", "note", title, message, missing_evidence=True, **where)]
    return []


def _own_notes(recording: Recording) -> list[Finding]:
    """What is missing from its files."""
    return [replace(note, title=f"{note.title} in {recording.label}") for note in recording.store]
