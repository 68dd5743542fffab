"""Records the traffic on vLLM and on transformers. What a folder already holds is not recorded again."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fixtures.engines import Engines
from tapreport.analyze.diff.recording import Recording, Source
from tapreport.analyze.reader.runs import open_tap
from tapreport.analyze.reader.stream import RankStream
from tapreport.analyze.reference.sequences import Sequences
from tapreport.hooks.reference.replay import Recipe, load, replay
from tapreport.hooks.reference.spans import Choice
from tapreport.tap.format import roles
from tapreport.tap.format.fingerprints import Fingerprints, pack
from tapreport.tap.format.records import Step, has_role
from tapreport.tap.format.step_range import StepRange

from .traffic import Side

LEVELS = ("light", "deep")
_ENGINE = {"max_num_seqs": 64, "max_num_batched_tokens": 192, "max_model_len": 256, "block_size": 16}


@dataclass(frozen=True)
class Recordings:
    """Of one model in one dtype. `side` names one of the traffic's."""

    folder: Path
    model: str
    dtype: str

    def tap(self, side: str, level: str, reference_dtype: str = "") -> Path:
        name = f"{side}-{reference_dtype}" if reference_dtype else side
        if level == "light" and not (self.folder / "light" / name).exists():
            thin_to_light(self.folder / "deep" / name, self.folder / "light" / name)
        return self.folder / level / name

    def outputs(self, side: str) -> dict[str, list[int]]:
        return dict(json.loads((self.folder / f"{side}.json").read_text()))

    def serve(self, engines: Engines, name: str, side: Side) -> None:
        if not (done := self.folder / f"{name}.json").exists():
            shutil.rmtree(tap := self.tap(name, "deep"), ignore_errors=True)
            env = {"VLLM_TAP": "deep", "VLLM_TAP_DIR": str(tap), "VLLM_TAP_VECTORS": "off"}
            engine, faults = _ENGINE | {"dtype": self.dtype}, list(side.faults.values())
            served = engines.run(self.model, side.requests, engine=engine, env=env, faults=faults)
            done.write_text(json.dumps(served.tokens))

    def replay(self, reqs: dict[str, list[str]]) -> None:
        """Runs some requests of each side through transformers, as `tapreport reference` does."""
        for dtype in ("float32", self.dtype):
            sides = [side for side in reqs if not self.tap(side, "deep", dtype).exists()]
            model = load(Recipe(self.model), dtype) if sides else None
            for side in sides:
                fed = Sequences()
                engine = Recording(Source(self.tap(side, "deep")), side, fed.on_step)
                numbers = [n for n, req in enumerate(engine.reqs) if req.rpartition("-")[0] in reqs[side]]
                engine = engine.part(np.flatnonzero(np.isin(engine.rows["req"], numbers)))
                chosen = [(each.tokens, Choice(each.rows, each.with_logits, each.dumped)) for each in fed.plan(engine)]
                shutil.rmtree(partial := self.folder / "partial", ignore_errors=True)
                replay(model, chosen, partial, "deep", lambda tokens: None)
                partial.rename(self.tap(side, "deep", dtype))


def thin_to_light(deep: Path, light: Path) -> None:
    """In eager mode the levels compute the same bits, so one run stands for both."""
    run = open_tap(deep).runs[-1]
    assert run.header
    kept = has_role(run.header.checkpoints, roles.KV, roles.FINAL, roles.LOGITS)
    checkpoints = [each for each, keep in zip(run.header.checkpoints, kept, strict=True) if keep]
    lines = [replace(run.header, level="light", checkpoints=checkpoints).encode()]
    steps: RankStream[Step] = RankStream(run.segments[0], StepRange())
    for step, _ in steps:
        own = step.fingerprints
        thinned = Fingerprints(own.hashes[:, kept], own.nonfinite[:, kept], pack(own.sketches[:, kept]))
        lines.append(replace(step, fingerprints=thinned).encode())
    light.mkdir(parents=True)
    (light / "tap-rank0.jsonl").write_bytes(b"".join(lines))
