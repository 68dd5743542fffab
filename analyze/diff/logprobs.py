"""How far apart the two sides' logprobs of the same tokens are. In RL, their exponentials are importance ratios."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.tap.format.types import Flags, Floats

from .comparison import RunComparison
from .recording import Recording, Rows
from .wording import located

_MOST_WORST = 5
_ADVICE = "serve with --logprobs-mode processed_logprobs, or state the trainer's own with record(..., temperature=T)"


@dataclass(frozen=True)
class _Worst:
    size: float
    where: dict[str, Any]
    facts: dict[str, Any]


class LogprobDiff:
    """Of the model's own logprobs. A trainer that states its temperature is held to what the engine returned."""

    def __init__(self) -> None:
        self._of_gaps = True  # a tap has no logprobs, so the gaps between the two best stand in
        self._parts: list[Floats] = []  # the good side's less the bad side's, or how far each gap moved
        self._worst: list[_Worst] = []

    def add(self, comparison: RunComparison, moved: Floats) -> None:
        aligned = comparison.pairs
        sides = (aligned.good, aligned.good.rows[aligned.good_rows]), (aligned.bad, aligned.rows)
        stated = np.any([np.isfinite(_temperatures(*side)) & _is_trainer(side[0]) for side in sides], 0)
        good, bad = (np.where(stated, _as_used(*side), side[1]["logprob"]) for side in sides)
        if self._of_gaps and np.isfinite(good).any() and np.isfinite(bad).any():
            self._of_gaps, self._parts, self._worst = False, [], []
        same = (sides[0][1]["sampled"] == sides[1][1]["sampled"]) & (aligned.rows["view"] == 0)
        pairs = np.flatnonzero(np.isfinite(moved) if self._of_gaps else same & np.isfinite(good) & np.isfinite(bad))
        self._parts.append(differences := moved[pairs] if self._of_gaps else good[pairs] - bad[pairs])
        for at in np.argsort(-np.abs(differences), kind="stable")[:_MOST_WORST].tolist():
            where = located(comparison, pair := int(pairs[at]))
            values = (None, None) if self._of_gaps else (float(good[pair]), float(bad[pair]))
            facts = {"req": where["req"], "pos": where["pos"], "token": int(aligned.rows["sampled"][pair])}
            facts |= {"good": values[0], "bad": values[1]}
            self._worst.append(_Worst(abs(float(differences[at])), where, facts))
        self._worst = sorted(self._worst, key=lambda each: -each.size)[:_MOST_WORST]

    @property
    def sizes(self) -> Floats:
        return np.abs(np.concatenate(self._parts))

    def to_json(self) -> dict[str, Any] | None:
        """A ratio is the good side's probability over the bad side's. `kl` is the k3 estimate of KL(bad, good)."""
        if not len(log_ratios := np.concatenate(self._parts)):
            return None
        sizes = np.abs(log_ratios)
        facts = {"mean_abs": sizes.mean(), "p99_abs": np.quantile(sizes, 0.99), "max_abs": sizes.max()}
        with np.errstate(over="ignore"):
            ratios = np.exp(log_ratios)
        exact = {"kl": np.mean(ratios - 1 - log_ratios), "ratio_min": ratios.min(), "ratio_max": ratios.max()}
        figures = {"tokens": len(sizes)} | {name: float(value) for name, value in (facts | exact).items()}
        rest = {"worst": [each.facts for each in self._worst], "of_gaps": self._of_gaps}
        return figures | dict.fromkeys(exact if self._of_gaps else ()) | rest

    def coverage(self) -> Coverage:
        if not (facts := self.to_json()):
            return Coverage(
                "logprobs", False, reason="no row has logits in both, with the same token or the same two best"
            )
        what = "the gap between the two best logprobs differs" if self._of_gaps else "the logprobs differ"
        sizes = f"a mean {facts['mean_abs']:.2g} and at most {facts['max_abs']:.2g}"
        detail = f"{count(facts['tokens'], 'token')}: {what} by {sizes}"
        ratios = (
            "" if self._of_gaps else f", which makes ratios from {facts['ratio_min']:.3g} to {facts['ratio_max']:.3g}"
        )
        return Coverage("logprobs", True, facts["tokens"], detail=detail + ratios)

    def beyond(self, limit: float) -> list[Finding]:
        """For `--max-logprob-diff`."""
        if not (over := int(np.count_nonzero((sizes := self.sizes) > limit))):
            return []
        worst = self._worst[0]
        message = (
            f"{over:,} of {count(len(sizes), 'token')} are beyond --max-logprob-diff {limit:g}, "
            f"and this one most, by {worst.size:.3g}."
        )
        evidence = {"moved": worst.size, "rows": over, "pattern": None}
        return [Finding("logprob_mismatch", "fault", "the logprobs differ", message, evidence=evidence, **worst.where)]


def temperature_findings(comparison: RunComparison) -> list[Finding]:
    """A trainer divides its logits by a temperature out of the recorder's sight, and the engine may not have."""
    aligned = comparison.pairs
    sides = [(aligned.good, aligned.good.rows[aligned.good_rows]), (aligned.bad, aligned.rows)]
    (trainer, its_rows), (engine, rows) = sides if _is_trainer(aligned.good) else sides[::-1]
    if not _is_trainer(trainer) or _is_trainer(engine):
        return []
    sampled_at, stated = _temperatures(engine, rows), _temperatures(trainer, its_rows)
    mode = engine.header.engine.get("logprobs_mode")
    returned_at = sampled_at if mode == "processed_logprobs" else np.ones(len(rows))
    differs: Flags = ~np.isclose(np.where(np.isnan(stated), sampled_at, stated), returned_at)
    if not len(pairs := np.flatnonzero(differs & np.isfinite(rows["returned"]) & np.isfinite(sampled_at))):
        return []
    first = int(pairs[0])
    said = f"The engine sampled at temperature {sampled_at[first]:g}, and its {mode} are at {returned_at[first]:g}."
    where: dict[str, Any] = located(comparison, first) | {"next": _ADVICE}
    if np.isfinite(stated[first]):
        message = f"{said} The trainer's are at {stated[first]:g}."
        return [Finding("logprob_mismatch", "fault", "the logprobs are at different temperatures", message, **where)]
    ratios = np.exp(rows["tempered"] - rows["returned"])[pairs]
    message = (
        f"{said} A trainer that divides its logits by {sampled_at[first]:g} gets importance ratios from "
        f"{np.nanmin(ratios):.3g} to {np.nanmax(ratios):.3g}. The tap does not say whether this one does."
    )
    title = "the returned logprobs are from before the temperature"
    return [Finding("logprob_mismatch", "note", title, message, missing_evidence=True, **where)]


def _is_trainer(recording: Recording) -> bool:
    return recording.header.engine_name == "transformers"


def _temperatures(recording: Recording, rows: Rows) -> Floats:
    """NaN where it is not stated. A greedy request's logprobs are at 1."""
    requests = map(recording.requests.get, recording.reqs)
    stated = [each and each.sampling.get("temperature") for each in requests]
    table = np.array([(heat or 1) if isinstance(heat, int | float) else np.nan for heat in stated], float)
    return np.asarray(table[rows["req"]])


def _as_used(recording: Recording, rows: Rows) -> Floats:
    used = rows["tempered"] if _is_trainer(recording) else rows["returned"]
    return np.where(np.isnan(used), rows["logprob"], used)
