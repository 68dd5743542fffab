"""`make noise`: how far apart healthy runs of a pretrained model get, and how small a fault still shows.

Ten answers are decoded in one batch, then replayed as prefills: in chunks, through vLLM's native model code
(which rounds differently in every layer, as another GPU kernel would), on three ranks, and in float32.
`tap/noise/` takes its bounds from this.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from fixtures.engines import Engines, Request
from fixtures.flaws import Flaw
from tapreport.analyze.diff.align import Alignment
from tapreport.analyze.diff.comparison import RunComparison
from tapreport.analyze.diff.recording import Recording, Source
from tapreport.analyze.reference.run import Options, check_against_reference
from tapreport.hooks.reference.replay import Recipe, load, replay
from tapreport.hooks.reference.spans import Choice
from tapreport.tap.noise.bounds import Noise
from tapreport.tap.settings import Level

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
FLAWED_LAYERS = range(1, 30, 4)
SCALES: dict[Level, dict[str, tuple[float, ...]]] = {
    "deep": {"float32": (1.001, 1.01), "float16": (1.01, 1.03), "bfloat16": (1.05, 1.1, 1.25)},
    "light": {"float32": (1.01,), "float16": (1.1,), "bfloat16": (1.25, 2)},
}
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


def _record(engines: Engines, folder: Path, dtype: str) -> list[int]:
    """Returns the first prompt with its answer."""

    def run(name: str, requests: list[Request], **engine: object) -> dict[str, list[int]]:
        env = {"VLLM_TAP": "deep", "VLLM_TAP_DIR": str(folder / name), "VLLM_TAP_ROWS": "all"}
        return engines.run(MODEL, requests, engine={"dtype": dtype} | engine, env=env).tokens

    prompts, params = _prompts(), {"max_tokens": NEW_TOKENS, "logprobs": None}
    output = run("decode", [Request(str(i), p, params) for i, p in enumerate(prompts)], enable_prefix_caching=False)
    replays = [Request(str(i), p + output[str(i)], {"max_tokens": 1}) for i, p in enumerate(prompts)]
    run("prefill", replays, max_num_batched_tokens=48)
    run("native prefill", replays, hf_overrides={"architectures": ["MistralForCausalLM"]})
    run("TP 3 prefill", replays, tensor_parallel_size=3)
    if dtype != "float32":
        run("float32 prefill", replays, dtype="float32")
    return replays[0].prompt


def _nearest_alarm(comparison: RunComparison) -> float:
    """The largest fraction of its threshold that any row, or run of rows, reaches."""
    pairs, indices = np.arange(len(comparison.pairs.rows)), range(len(comparison.pairs.checkpoints))
    low, high = 0.0, 2.0
    for _ in range(8):
        middle = (low + high) / 2
        alarm = any(len(comparison.detector.out(checkpoint_index, pairs, middle)) for checkpoint_index in indices)
        low, high = (middle, high) if alarm else (low, middle)
    return high


def _summarize(comparison: RunComparison) -> str:
    pairs, rows = comparison.pairs, np.nan_to_num(comparison.distances.distance).astype(float)
    onset = max((distance[distance > 0][0] for distance in rows if distance.any()), default=0)
    figures = (f"{x * 100:.3g}%" for x in (onset, *np.quantile(rows.max(1), [0.5, 0.99, 1])))
    alarms = sum(Noise.of(pairs.bad.header).first_divergent(distance, lockstep=False) is not None for distance in rows)
    cells = [pairs.bad.header.dtype, pairs.good.label, len(rows), *figures, alarms, f"{_nearest_alarm(comparison):.2f}"]
    return f"| {' | '.join(map(str, cells))} |"


def _sensitivity(decode: Recording, tokens: list[int], folder: Path, level: Level) -> str:
    """Scales one block's output in transformers, and diffs that against vLLM's decode."""
    model, every, found = load(Recipe(MODEL), decode.header.dtype), np.arange(len(tokens) - 1), []
    blocks = [(layer, *block) for layer in FLAWED_LAYERS for block in (("self_attn", "attn"), ("mlp", "mlp"))]
    for scale in SCALES[level][decode.header.dtype]:
        named = []
        for layer, module, part in blocks:
            tap = folder / f"{level}-{scale}-{layer}-{part}"
            with Flaw("scale", f"layers.{layer}.{module}", scale).inject(model):
                replay(model, [(tokens, Choice(every, every[:0], every[:0]))], tap, level, lambda done: None)
            comparison = RunComparison.of(Alignment.of(decode, Recording(Source(tap), "flawed")))
            first = [comparison.pairs.checkpoints[each.checkpoint_index].name for each in comparison.divergences[:1]]
            right = [f"L{layer}.{part}.out", f"L{layer + 1}.kv" if layer < FLAWED_LAYERS[-1] else "final"]
            named += [name == right[level == "light"] for name in first]
        found.append(f"x{scale}: {sum(named)} of {len(blocks)} named, {len(named) - sum(named)} misplaced")
    return f"{decode.header.dtype} at {level}, {len(every)} rows: {'; '.join(found)}"


def main() -> None:
    print("| Decode in | Against | Rows | Worst onset | Widest: median | 99% | Worst | Twin alarms | Nearest alarm |")
    print("|---|---|---|---|---|---|---|---|---|", flush=True)
    sensitivities = []
    with tempfile.TemporaryDirectory() as scratch, Engines(Path(scratch)) as engines:
        for dtype in sys.argv[1:] or SCALES["deep"]:
            folder = Path(scratch) / dtype
            tokens = _record(engines, folder, dtype)
            decode = Recording(Source(folder / "decode"), "decode")
            for other in sorted(set(folder.iterdir()) - {folder / "decode"}, reverse=True):
                print(
                    _summarize(RunComparison.of(Alignment.of(Recording(Source(other), other.name), decode))), flush=True
                )
            checked = check_against_reference(decode.source, Options())
            assert checked is not None
            print(_summarize(checked[0].comparison), flush=True)
            sensitivities += [_sensitivity(decode, tokens, folder, level) for level in SCALES]
    print("", *sensitivities, sep="\n")


if __name__ == "__main__":
    main()
