"""`make noise`: how far apart healthy twins get on a pretrained model. `tap/noise.py` takes its bounds from this.

Ten answers are decoded in one batch, then replayed as prefills: in chunks, through vLLM's native model code
(which rounds differently in every layer, as another GPU kernel would), and in float32.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from fixtures.engines import Engines, Request
from tapreport.analyze.checks import decode
from tapreport.analyze.runs import open_tap
from tapreport.analyze.stream import RankStream
from tapreport.tap.noise import Noise
from tapreport.tap.prints import distances
from tapreport.tap.record import Step
from tapreport.tap.steps import StepRange

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
QUESTIONS = (
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "What is 1234 times 56? Show each step.",
    "Translate into French: the train leaves at nine.",
    "Tell a short story about a lighthouse keeper.",
    "List the planets in order, with one fact each.",
    "Give a JSON object that describes a bicycle.",
    "Repeat the word banana forty times.",
    "Summarise the causes of the First World War.",
    "How do I undo my last git commit?",
)


def _prompts() -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]


def _steps(folder: Path) -> Iterator[Step]:
    def refuse(loss: object) -> None:
        raise RuntimeError(f"the recorder lost something: {loss}")

    for step, _ in RankStream(open_tap(folder).runs[-1].pieces[0], StepRange(), decode, refuse):
        yield step


def _record(engines: Engines, folder: Path, dtype: str) -> None:
    def run(name: str, requests: list[Request], **engine: object) -> dict[str, list[int]]:
        env = {"VLLM_TAP": "deep", "VLLM_TAP_DIR": str(folder / name), "VLLM_TAP_ROWS": "all"}
        return engines.run(MODEL, requests, engine={"dtype": dtype} | engine, env=env).tokens

    prompts, params = _prompts(), {"max_tokens": NEW_TOKENS, "logprobs": None}
    output = run("decode", [Request(str(i), p, params) for i, p in enumerate(prompts)], enable_prefix_caching=False)
    replays = [Request(str(i), p + output[str(i)], {"max_tokens": 1}) for i, p in enumerate(prompts)]
    run("prefill", replays, max_num_batched_tokens=48)
    run("native prefill", replays, hf_overrides={"architectures": ["MistralForCausalLM"]})
    if dtype != "float32":
        run("float32 prefill", replays, dtype="float32")


def _summarise(base: Path, other: Path) -> str:
    firsts = {key: (step.prints, row) for step in _steps(base) for row, key in enumerate(step.keys.tolist())}
    header = open_tap(base).runs[-1].header
    assert header is not None
    rows = [
        np.nan_to_num(distances(*firsts[key], step.prints, row))
        for step in _steps(other)
        for row, key in enumerate(step.keys.tolist())
        if key in firsts
    ]
    onset = max((apart[apart > 0][0] for apart in rows if apart.any()), default=0)
    figures = (f"{x * 100:.2g}%" for x in (onset, *np.quantile([apart.max() for apart in rows], [0.5, 0.99, 1])))
    alarms = sum(Noise.of(header).culprit(apart, lockstep=False) is not None for apart in rows)
    return f"| {header.dtype} | {other.name} | {len(rows)} | {' | '.join(figures)} | {alarms} |"


def main() -> None:
    print("| Decode in | Against | Rows | Worst onset | Widest: median | 99th percentile | Worst | Alarms |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch, Engines(Path(scratch)) as engines:
        for dtype in sys.argv[1:] or ("float32", "float16", "bfloat16"):
            folder = Path(scratch) / dtype
            _record(engines, folder, dtype)
            for other in sorted(set(folder.iterdir()) - {folder / "decode"}, reverse=True):
                print(_summarise(folder / "decode", other), flush=True)


if __name__ == "__main__":
    main()
