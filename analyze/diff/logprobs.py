"""How far apart the two sides' logprobs of the same tokens are. In RL, their exponentials are importance ratios."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.tap.format.types import Flags, Floats, Ints

from .comparison import RunComparison
from .recording import Recording, Rows
from .wording import located

_MOST_WORST = 5
_ADVICE = "serve with --logprobs-mode processed_logprobs, or state the trainer's own with record(..., temperature=T)"


@dataclass(frozen=True)
class LogprobDiff:
    comparison: RunComparison
    pairs: Ints
    good: Floats
    bad: Floats
    of_gaps: bool  # a tap has no logprobs, so the gaps between the two best stand in: `bad` is how far they moved

    @classmethod
    def of(cls, comparison: RunComparison, moved: Floats) -> Self:
        """Of the model's own logprobs. A trainer that states its temperature is held to what the engine returned."""
        aligned = comparison.pairs
        sides = (aligned.good, aligned.good.rows[aligned.good_rows]), (aligned.bad, aligned.rows)
        stated = np.any([np.isfinite(_temperatures(*side)) & _is_trainer(side[0]) for side in sides], 0)
        good, bad = (np.where(stated, _as_used(*side), side[1]["logprob"]) for side in sides)
        same = (sides[0][1]["sampled"] == sides[1][1]["sampled"]) & (aligned.rows["view"] == 0)
        if np.isfinite(good).any() and np.isfinite(bad).any():
            pairs = np.flatnonzero(same & np.isfinite(good) & np.isfinite(bad))
            return cls(comparison, pairs, good[pairs], bad[pairs], False)
        pairs = np.flatnonzero(np.isfinite(moved))
        return cls(comparison, pairs, np.zeros(len(pairs)), moved[pairs], True)

    @property
    def sizes(self) -> Floats:
        return np.abs(self.bad - self.good)

    def to_json(self) -> dict[str, Any] | None:
        """A ratio is the good side's probability over the bad side's. `kl` is the k3 estimate of KL(bad, good)."""
        if not len(self.pairs):
            return None
        sizes, log_ratios, rows = self.sizes, self.good - self.bad, self.comparison.pairs.rows
        facts = {
            "tokens": len(sizes),
            "mean_abs": sizes.mean(),
            "p99_abs": np.quantile(sizes, 0.99),
            "max_abs": sizes.max(),
        }
        with np.errstate(over="ignore"):
            ratios = np.exp(log_ratios)
        exact = {"kl": np.mean(ratios - 1 - log_ratios), "ratio_min": ratios.min(), "ratio_max": ratios.max()}
        worst = []
        for at in np.argsort(-sizes, kind="stable")[:_MOST_WORST].tolist():
            where = located(self.comparison, pair := int(self.pairs[at]))
            values = (
                {"good": None, "bad": None}
                if self.of_gaps
                else {"good": float(self.good[at]), "bad": float(self.bad[at])}
            )
            worst.append({"req": where["req"], "pos": where["pos"], "token": int(rows["sampled"][pair]), **values})
        figures = {name: float(value) for name, value in (facts | exact).items()} | {"tokens": len(sizes)}
        return figures | dict.fromkeys(exact if self.of_gaps else ()) | {"worst": worst, "of_gaps": self.of_gaps}

    def coverage(self) -> Coverage:
        if not (facts := self.to_json()):
            return Coverage(
                "logprobs", False, reason="no row has logits in both, with the same token or the same two best"
            )
        what = "the gap between the two best logprobs differs" if self.of_gaps else "the logprobs differ"
        sizes = f"a mean {facts['mean_abs']:.2g} and at most {facts['max_abs']:.2g}"
        detail = f"{count(facts['tokens'], 'token')}: {what} by {sizes}"
        ratios = (
            "" if self.of_gaps else f", which makes ratios from {facts['ratio_min']:.3g} to {facts['ratio_max']:.3g}"
        )
        return Coverage("logprobs", True, facts["tokens"], detail=detail + ratios)

    def beyond(self, limit: float) -> list[Finding]:
        """For `--max-logprob-diff`."""
        if not len(over := np.flatnonzero(self.sizes > limit)):
            return []
        worst = int(self.sizes.argmax())
        message = (
            f"{len(over):,} of {count(len(self.pairs), 'token')} are beyond --max-logprob-diff {limit:g}, "
            f"and this one most, by {self.sizes[worst]:.3g}."
        )
        evidence = {"moved": float(self.sizes[worst]), "rows": len(over), "pattern": None}
        where = located(self.comparison, int(self.pairs[worst]))
        return [Finding("logprob_mismatch", "fault", "the logprobs differ", message, evidence=evidence, **where)]

    def temperatures(self) -> list[Finding]:
        """A trainer divides its logits by a temperature out of the recorder's sight, and the engine may not have."""
        aligned = self.comparison.pairs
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
        where: dict[str, Any] = located(self.comparison, first) | {"next": _ADVICE}
        if np.isfinite(stated[first]):
            message = f"{said} The trainer's are at {stated[first]:g}."
            return [
                Finding("logprob_mismatch", "fault", "the logprobs are at different temperatures", message, **where)
            ]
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
