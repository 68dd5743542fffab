"""The models and dtypes that are measured, and each one's recordings and verdicts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fixtures.engines import Engines

from .recordings import Recordings
from .traffic import Traffic, make_traffic
from .verdicts import Outcome, against, against_twins, names_the_layer

# No threshold is set from GPT-2.
MODELS = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "GPT-2": "openai-community/gpt2",
}
DTYPES = ("bfloat16", "float16")
AGAINST = ("twin", "good run", "reference")
_HEALTHY_REPLAYED = 32


@dataclass(frozen=True)
class Damage:
    """Of the faults that changed their request's output, by victim."""

    clean: list[str]
    unexplained: list[str]
    misplaced: list[str]  # not clean, but the first finding is in another layer


@dataclass(frozen=True)
class Setup:
    traffic: Traffic
    recordings: Recordings

    @classmethod
    def of(cls, folder: Path, name: str, dtype: str, prompts: int) -> Self:
        return cls(make_traffic(MODELS[name], prompts), Recordings(folder / f"{name}-{dtype}", MODELS[name], dtype))

    def record(self, engines: Engines) -> None:
        self.recordings.serve(engines, self.traffic)
        healthy = [request.id for request in self.traffic.healthy[:_HEALTHY_REPLAYED]]
        self.recordings.replay({"healthy": healthy, "damaged": self.victims()})

    def victims(self) -> list[str]:
        """Those whose output differs from their healthy twin's."""
        outputs = self.recordings.outputs("damaged")
        return [name for name in self.traffic.faults if outputs[name] != outputs[name.replace("victim", "again")]]

    def outcome(self, side: str, level: str, other: str) -> Outcome:
        """`other` is one of `AGAINST`."""
        tap, dtype, reqs = self.recordings.tap, self.recordings.dtype, self.victims() if side == "damaged" else None
        if other == "twin":
            return against_twins(tap(side, level))
        if other == "reference":
            return against(tap(side, level, "float32"), tap(side, level), reqs, tap(side, level, dtype))
        if reqs is None:  # the victims' twins are a second healthy run, in other batches
            reqs = [name.replace("victim", "again") for name in self.traffic.faults]
        return against(tap("healthy", level), tap("damaged", level), reqs, together=side == "healthy")

    def damage(self, level: str, other: str) -> Damage:
        found, victims = self.outcome("damaged", level, other).findings, self.victims()
        first = {name: found[name][0] for name in victims if found.get(name)}
        faults, layers = self.traffic.faults, self.traffic.layers
        return Damage(
            [name for name in victims if name not in first],
            [name for name, finding in first.items() if finding.severity != "fault"],
            [name for name, finding in first.items() if not names_the_layer(finding, faults[name], layers)],
        )
