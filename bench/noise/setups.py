"""The models and dtypes that are measured, and each one's recordings and verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fixtures.engines import Engines

from .recordings import Recordings
from .traffic import FAINT_FACTORS, Traffic, make_traffic
from .verdicts import Outcome, against, against_twins, names_the_layer

# No threshold is set from GPT-2.
MODELS = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "GPT-2": "openai-community/gpt2",
}
DTYPES = ("bfloat16", "float16")
AGAINST = ("twin", "good run", "reference")


@dataclass(frozen=True)
class Damage:
    victims: list[str]
    clean: list[str]
    unexplained: list[str]
    misplaced: list[str]  # not clean, but the first finding is in another layer

    @property
    def placed(self) -> int:
        return len(self.victims) - len(self.clean) - len(self.misplaced)


@dataclass(frozen=True)
class Setup:
    traffic: Traffic
    recordings: Recordings

    @classmethod
    def of(cls, folder: Path, name: str, dtype: str, prompts: int) -> Self:
        return cls(make_traffic(MODELS[name], prompts), Recordings(folder / f"{name}-{dtype}", MODELS[name], dtype))

    def record(self, engines: Engines, sides: Sequence[str] = ("healthy", "damaged", "faint")) -> None:
        for name in sides:
            self.recordings.serve(engines, name, self.traffic.sides[name])
        healthy = [request.id for request in self.traffic.sides["healthy"].requests if request.id.startswith("base")]
        self.recordings.replay({name: healthy if name == "healthy" else self.victims(name) for name in sides})

    def victims(self, side: str) -> list[str]:
        """Of the damaged ones, only those whose output differs from their twin's."""
        own, outputs, good = self.traffic.sides[side], self.recordings.outputs(side), self.recordings.outputs("healthy")
        found = []
        for request in (each for each in own.requests if each.id in own.faults):
            mine, twins = outputs[request.id], outputs[_twin_of(request.id)]
            before = (own.faults[request.id].positions or [0])[0] + 1 - len(request.prompt)
            # If rounding tips a token before the fault, no healthy request gets to its rows.
            reached = mine[:before] == twins[:before] == good[request.id.replace("victim", "base")][:before]
            found += [request.id] * (reached and (side == "faint" or mine != twins))
        return found

    def outcome(self, side: str, level: str, other: str) -> Outcome:
        """`other` is one of `AGAINST`."""
        tap, dtype, reqs = self.recordings.tap, self.recordings.dtype, self.victims(side) or None
        if other == "twin":
            return against_twins(tap(side, level))
        if other == "reference":
            return against(tap(side, level, "float32"), tap(side, level), reqs, tap(side, level, dtype))
        if side == "healthy":  # the victims' twins are a second healthy run, in other batches
            twins = list(map(_twin_of, self.traffic.sides["damaged"].faults))
            return against(tap(side, level), tap("damaged", level), twins, together=True)
        return against(tap("healthy", level), tap(side, level), reqs)

    def damage(self, side: str, level: str, other: str) -> Damage:
        found, victims = self.outcome(side, level, other).findings, self.victims(side)
        first = {name: found[name][0] for name in victims if found.get(name)}
        faults, layers = self.traffic.sides[side].faults, self.traffic.layers
        return Damage(
            victims,
            [name for name in victims if name not in first],
            [name for name, finding in first.items() if finding.severity != "fault"],
            [name for name, finding in first.items() if not names_the_layer(finding, faults[name], layers)],
        )

    def smallest_seen(self, level: str, other: str) -> float | None:
        """The factor from which on no faint fault is clean."""
        faults = self.traffic.sides["faint"].faults
        missed = max((faults[name].factor for name in self.damage("faint", level, other).clean), default=1)
        return next((factor for factor in FAINT_FACTORS if factor > missed), None)


def _twin_of(victim: str) -> str:
    return victim.replace("victim", "again")
