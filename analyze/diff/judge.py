"""Judges one recording against another."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tapreport.analyze.result.charts import HeatMap
from tapreport.analyze.result.finding import Coverage, Finding, by_severity
from tapreport.analyze.result.timelines import Decode
from tapreport.tap.noise.floor import STORAGE_ERROR
from tapreport.tap.noise.limits import TOGETHER

from .comparison import RunComparison
from .logprobs import LogprobDiff
from .recording import Recording
from .sampler import SamplerDiff
from .settings import Setting, differing_settings, quantization
from .tally import DiffTally
from .wording import divergence_finding, flip_notes, located

_RUN = 8  # the heat map's bound is the one for this many neighbouring rows
_MOST_ALIKE = 20  # findings with one title


@dataclass(frozen=True)
class Diff:
    good: Recording
    bad: Recording
    covered: int  # of the bad run's rows
    findings: list[Finding]  # faults first, the likeliest root cause at the head
    checks: list[Coverage]
    settings: list[Setting]
    decode: Decode | None
    logprob_diff: LogprobDiff
    heat: HeatMap
    caveat: str = ""  # what the headline adds if it is clean

    @classmethod
    def of(cls, comparison: RunComparison, kind: str, decode: Decode | None, unpaired: str) -> Self:
        """`kind` is that of a divergence's finding, and `unpaired` says why a row may have no partner."""
        return cls.of_parts(comparison.pairs.good, comparison.pairs.bad, [comparison], kind, decode, unpaired)

    @classmethod
    def of_parts(
        cls,
        good: Recording,
        bad: Recording,
        parts: Iterable[RunComparison],
        kind: str,
        decode: Decode | None,
        unpaired: str,
    ) -> Self:
        """It holds one part at a time."""
        tally, logprobs, heat = DiffTally(good, bad), LogprobDiff(), None
        found: list[Finding] = []
        notes: dict[str, Finding] = {}
        for comparison in parts:
            sampler = SamplerDiff(comparison, kind, decode)
            own = [
                sampler.with_first_difference(divergence_finding(comparison, d, kind)) for d in comparison.divergences
            ]
            found = _earliest(found + own + sampler.findings())
            for note in (*flip_notes(comparison), *_both_nonfinite(comparison)):
                notes.setdefault(note.title, note)
            tally.add(comparison)
            logprobs.add(comparison, sampler.moved)
            heat = _drawn(heat, comparison)
            del comparison, sampler
        assert heat
        findings = by_severity([*found, *notes.values(), *_own_notes(bad), *_own_notes(good)])
        checks = [tally.rows(), logprobs.coverage(), *tally.left_out(unpaired)]
        settings = differing_settings(good.header, bad.header)
        result = cls(good, bad, tally.covered, findings, checks, settings, decode, logprobs, heat)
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


def _earliest(findings: list[Finding]) -> list[Finding]:
    """By position, less those that many earlier ones repeat."""
    times, kept = Counter[object](), []
    for finding in sorted(findings, key=lambda finding: finding.pos or 0):
        times[alike := (finding.title, finding.severity)] += 1
        if times[alike] <= _MOST_ALIKE:
            kept.append(finding)
    return kept


def _drawn(heat: HeatMap | None, comparison: RunComparison) -> HeatMap:
    pairs = comparison.pairs
    caption = (
        f"{pairs.bad.label.capitalize()} against {pairs.good.label}. The noise is what a run of {_RUN} rows may reach, "
        "and a lone row may go beyond it."
    )
    heat = heat or HeatMap(pairs.checkpoints, caption)
    heat.add_rows(pairs.rows["pos"], comparison.distances.distance, comparison.bounds(TOGETHER[_RUN]) + STORAGE_ERROR)
    return heat


def _both_nonfinite(comparison: RunComparison) -> list[Finding]:
    """Rows that are non-finite in both runs agree, but are still wrong."""
    pairs = comparison.pairs
    suspects = np.flatnonzero(pairs.rows["nonfinite"] & ~comparison.downstream)
    for checkpoint_index, checkpoint in enumerate(pairs.checkpoints):
        rows = suspects[np.isfinite(comparison.distances.distance[suspects, checkpoint_index])]
        if len(rows := rows[pairs.bad.cells(pairs.bad_rows[rows], [checkpoint.name])["nonfinite"][:, 0] > 0]):
            message = "Both hold NaN or infinite values there. Check the weights with `tapreport weights scan`."
            where = located(comparison, int(rows[0]), checkpoint)
            title = f"both are non-finite at {checkpoint.name}"
            return [Finding("nonfinite_in_both", "note", title, message, missing_evidence=True, **where)]
    return []


def _own_notes(recording: Recording) -> list[Finding]:
    """What is missing from its files."""
    return [replace(note, title=f"{note.title} in {recording.label}") for note in recording.store]
