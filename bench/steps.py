"""The far side of `bench.recorder`: several real engines in one process, stepped in turn."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fixtures.meter import Meter, writer_seconds

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT_TOKENS = 32
SETTLING_STEPS = 4


class Engine:
    """An engine that has prefilled a batch of different prompts, and decodes when it is told to."""

    def __init__(self, folder: Path, level: str, batch: int, **arguments: Any) -> None:
        from vllm import LLM

        from tapreport.hooks.common import op

        self._tap = folder / f"tap-{level}"
        os.environ.update(VLLM_TAP=level, VLLM_TAP_DIR=str(self._tap))
        self.llm = LLM(enforce_eager=True, **{"max_model_len": 512, "max_num_batched_tokens": 512} | arguments)
        self._recorder = None if level == "off" else op._recorder
        self.around: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._prefill(batch)

    def _prefill(self, batch: int) -> None:
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=400, ignore_eos=True, detokenize=False)
        for number, prompt in enumerate(np.random.default_rng(0).integers(10, 250, (batch, PROMPT_TOKENS)).tolist()):
            self.llm.llm_engine.add_request(str(number), {"prompt_token_ids": prompt}, params)
        for _ in range(SETTLING_STEPS + batch * PROMPT_TOKENS // 512):
            self.step()

    def step(self) -> float:
        """The CPU seconds of all threads and of the writer, up to the moment when the step's record is written."""
        start = time.process_time() + self.writer_seconds()
        with self.around():
            self.llm.llm_engine.step()
        if self._recorder:
            self._recorder.drain()
        return time.process_time() + self.writer_seconds() - start

    def writer_seconds(self) -> float:
        return writer_seconds(self._recorder) if self._recorder else 0

    def check_nothing_was_lost(self) -> None:
        for path in self._tap.glob("*.jsonl"):
            if lost := [line for line in path.read_text().splitlines() if line.startswith('{"err"')]:
                raise RuntimeError(f"the recorder lost something: {lost[0]}")


def in_turn(engines: dict[str, Engine], rounds: int) -> dict[str, Any]:
    """Each round steps every engine once, in an order of its own."""
    random, names = np.random.default_rng(0), list(engines)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in random.permutation(names):
            times[name].append(engines[name].step())
    for engine in engines.values():
        engine.check_nothing_was_lost()
    return {name: np.array(seconds) for name, seconds in times.items()}


def smol(folder: Path, level: str) -> Engine:
    return Engine(folder, level, 8, model=MODEL, dtype="bfloat16", max_num_seqs=8)


def tiny(folder: Path, layers: int, batch: int) -> Engine:
    from fixtures import models

    recipe = models.RECIPES["mistral"]
    models.RECIPES["tiny"] = replace(recipe, config=recipe.config | {"num_hidden_layers": layers})
    room = {"max_model_len": 512, "max_num_seqs": batch, "max_num_batched_tokens": 512, "num_gpu_blocks_override": 1024}
    return Engine(folder, "light", batch, **models.save("tiny", folder) | room)


def levels(folder: Path, rounds: str) -> dict[str, Any]:
    """For each level, the median of the rounds' ratios and its 95% bootstrap interval."""
    engines = {level: smol(folder, level) for level in ("light", "off", "ops", "deep")}
    times = in_turn(engines | {"control": smol(folder, "off")}, int(rounds))
    result: dict[str, Any] = {"step_ms": np.median(times["off"]) * 1000}
    for name, seconds in times.items():
        ratios = seconds / times["off"]
        medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), 1)
        result[name] = np.median(ratios), *np.percentile(medians, [2.5, 97.5])
    return result


def ops(folder: Path, layers: str) -> dict[str, Any]:
    meter = Meter(count_ops=True)
    engine, counts = tiny(folder, int(layers), 8), []
    for _ in range(40):
        meter.reset()
        engine.step()
        counts.append(meter.ops.total())
    engine.check_nothing_was_lost()
    return {"usual": int(np.median(counts)), "most": max(counts)}


def thread(folder: Path, kernels: str) -> dict[str, Any]:
    """The engine's figure needs the kernels off. The writer's needs them on, or it finds every row changed."""
    os.environ["VLLM_TAP_AUDIT_MB"] = "8"  # 512 rows a step, as a GPU's default is for an 8B model
    meter = Meter(count_ops=False, run_kernels=kernels == "on")
    engine, steps, seconds = tiny(folder, 32, 64), 64, 0.0  # two blocks' worth, so that new blocks are counted in
    start = engine.writer_seconds()
    for _ in range(steps):
        meter.reset()
        engine.step()
        seconds += meter.seconds
    writing = engine.writer_seconds() - start
    engine.check_nothing_was_lost()
    return {"ms": seconds / steps * 1000, "writer_ms": writing / steps * 1000}


def rival(folder: Path, name: str, rounds: str) -> dict[str, Any]:
    engines = {"deep": smol(folder, "deep"), "off": smol(folder, "off"), "rival": smol(folder, "off")}
    model = engines["rival"].llm.llm_engine.model_executor.driver_worker.get_model()
    engines["rival"].around = _debug_mode(model) if name == "DebugMode" else _msprobe(model, folder)
    times = in_turn(engines, int(rounds))
    if name == "msprobe" and not any('"md5"' in path.read_text() for path in folder.rglob("dump.json")):
        raise RuntimeError("msprobe wrote no checksums")
    return {f"{side}_ms": np.median(times[side] - times["off"]) * 1000 for side in ("deep", "rival")}


def _debug_mode(model: Any) -> Callable[[], AbstractContextManager[Any]]:
    """Around the model's forward pass alone, and with nothing written out."""
    from torch.utils._debug_mode import DebugMode

    forward = model.forward

    def hashed(*args: Any, **kwargs: Any) -> Any:
        with DebugMode(), DebugMode.log_tensor_hashes():
            return forward(*args, **kwargs)

    model.forward = hashed
    return nullcontext


def _msprobe(model: Any, folder: Path) -> Callable[[], AbstractContextManager[Any]]:
    sys.path.append(os.environ["BENCH_PATH"])
    from msprobe.pytorch import PrecisionDebugger

    checksums = {"summary_mode": "md5", "scope": [], "list": [], "data_mode": ["all"]}
    config = {"task": "statistics", "dump_path": str(folder / "msprobe"), "level": "L0", "statistics": checksums}
    (folder / "msprobe.json").write_text(json.dumps(config))
    debugger = PrecisionDebugger(config_path=str(folder / "msprobe.json"))

    @contextmanager
    def dumping() -> Iterator[None]:
        debugger.start(model=model)
        yield
        debugger.stop()
        debugger.step()

    return dumping


if __name__ == "__main__":
    measures: dict[str, Callable[..., dict[str, Any]]] = {m.__name__: m for m in (levels, ops, thread, rival)}
    name, folder, *rest = sys.argv[1:]
    Path(folder, "result.json").write_text(json.dumps(measures[name](Path(folder), *rest)))
