"""`diff` and `reference` on real vLLM: healthy runs are clean, and a fault that hits all rows gets its layer."""

import re

import pytest

from fixtures.engines import Engines, Request
from fixtures.faults import Fault
from fixtures.flaws import Flaw

pytestmark = pytest.mark.vllm

TOKENS = 8
PROMPTS = {"short": [5, 9, 200, 17, 33], "long": list(range(40, 75)), "echo": [5, 6, 7] * 4}
ROWS = sum(len(prompt) + TOKENS - 1 for prompt in PROMPTS.values())
NGRAMS = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
SMOL = "HuggingFaceTB/SmolLM2-135M"


def requests(tag, late=False):
    params = {"max_tokens": TOKENS, "logprobs": None}
    return [Request(f"{tag}-{name}", p, params, after=n * late) for n, (name, p) in enumerate(PROMPTS.items())]


def serve(engines, folder, model="mistral", level="deep", asked=None, env=None, **options):
    settings = {"VLLM_TAP": level, "VLLM_TAP_DIR": str(folder), "VLLM_TAP_ROWS": "all"}
    return engines.run(model, asked or requests("run"), env=settings | (env or {}), **options)


def pattern(result):
    return (result.findings[0]["evidence"]["pattern"] or {}).get("name")


@pytest.fixture(scope="module")
def good(engines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    serve(engines, folder, asked=requests("tapdump"))
    return folder


HEALTHY = {
    "TP 2": ({"tensor_parallel_size": 2}, {}, "tp"),
    "PP 2, at light": ({"pipeline_parallel_size": 2}, {"level": "light"}, "pp"),
    "chunked": ({"max_num_batched_tokens": 16}, {"asked": requests("late", late=True)}, "max_num_batched_tokens"),
    "speculative": ({"speculative_config": NGRAMS, "async_scheduling": True}, {}, "speculation"),
    "Transformers backend": ({}, {"model": "llama"}, "model_class"),
    "compiled": ({"enforce_eager": False}, {"env": {"TORCH_COMPILE_DISABLE": "0"}}, "compile_mode"),
    "bfloat16": ({"dtype": "bfloat16"}, {}, "dtype"),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_pairs_are_clean(engines, good, tap, report, name):
    engine, options, setting = HEALTHY[name]
    serve(engines, tap, engine=engine, **options)
    for result in (report("diff", good, tap), report("diff", tap, good)):
        assert (result.code, result.faults) == (0, [])
        assert setting in [each["name"] for each in result.json["settings"]]
        # In 16 bits a tie can part the tokens, and a draft that is rejected may still have been right.
        assert result.rows["rows"] >= (ROWS - 3 * TOKENS if name == "bfloat16" else ROWS)
        assert result.rows["logprobs"] >= 3
        assert "lay it out" not in result.unchecked
        assert "weights_differ" not in result.kinds
    checked = report("reference", tap)
    assert (checked.code, checked.faults, checked.rows["rows"] >= ROWS) == (0, [], True)


# Each with the TP size that it runs at, against a good run at 1, and where and how it must show.
FLAWS = [
    (Flaw("scale", "layers.2.mlp", 1.01), 2, "L2.mlp.out", "scaled"),
    (Flaw("scale", "layers.1.self_attn", 2), 2, "L1.attn.out", "scaled"),
    (Flaw("offset", "layers.3.mlp", 0.05), 1, "L3.mlp.out", "offset"),
    (Flaw("swap_halves", "layers.0.mlp"), 2, "L0.mlp.out", "swapped_halves"),
    (Flaw("previous_row", "layers.2.self_attn"), 1, "L2.attn.out", "other_row"),
    (Flaw("swap_gate_and_up", "layers.1.mlp.gate_up_proj"), 2, "L1.mlp.out", None),
    (Flaw("other_rope_pairing", "layers.2.self_attn.qkv_proj"), 2, "L2.attn.k", "rotated"),
    (Flaw("drop_query_head", "layers.3.self_attn.qkv_proj", 2), 2, "L3.attn.q", "one_head"),
    (Flaw("add_to_weight", "layers.1.post_attention_layernorm", -1), 1, "L1.mlp.in", "zeroed"),
]


@pytest.mark.parametrize(("flaw", "tp", "checkpoint", "named"), FLAWS, ids=[f"{f[0].kind}-{f[2]}" for f in FLAWS])
def test_both_commands_name_the_layer(engines, good, tap, report, flaw, tp, checkpoint, named):
    serve(engines, tap, asked=requests("tapdump"), engine={"tensor_parallel_size": tp}, setup=flaw.setup)
    diff, reference = report("diff", good, tap), report("reference", tap)
    for result in (diff, reference):
        assert (result.code, len(result.faults)) == (1, 1)
        assert result.first("checkpoint", "layer", "pos") == (checkpoint, int(checkpoint[1]), 0)
        assert (pattern(result), result.findings[0]["evidence"]["exact"]) == (named, True)
        assert ("TP size" in result.findings[0]["message"]) == (flaw.amount == tp and flaw.kind == "scale")
    if flaw.kind == "add_to_weight":
        assert [f["tensor"] for f in diff.findings if f["kind"] == "weights_differ"] == [f"model.{flaw.module}.weight"]

    for dump in tap.glob("*.pt"):
        dump.unlink()
    sketched = report("diff", good, tap)
    assert (sketched.first("checkpoint"), sketched.findings[0]["evidence"]["exact"]) == ((checkpoint,), False)


def test_light_shows_a_fault_in_the_next_layer_and_says_how_to_see_more(engines, good, tap, report):
    serve(engines, tap, "llama", "light", setup=Flaw("scale", "layers.1.mlp", 1.01).setup)
    for result in (report("diff", good, tap), report("reference", tap)):
        assert result.first("checkpoint", "last_good") == ("L2.kv", "L1.kv")
        assert "VLLM_TAP=deep VLLM_TAP_VECTORS=1-1" in result.findings[0]["next"]


def test_sampling_is_no_fault_and_a_wrong_greedy_token_is(engines, good, tap, report):
    ways = {"hot": {"temperature": 1.5, "seed": 1}, "biased": {"logit_bias": {7: 50.0}}, "victim": {}}
    asked = [Request(name, PROMPTS["short"], {"max_tokens": TOKENS} | params) for name, params in ways.items()]
    serve(engines, tap, level="light", asked=asked, faults=[Fault("runner_up", "victim", step=3)])
    for command in (["diff", good, tap], ["reference", tap]):
        assert [(f["kind"], f["pos"], f["req"][:6]) for f in report(*command).faults] == [
            ("token_mismatch", 6, "victim")
        ]
        assert [report(*command, "--req", req).code for req in ("hot", "biased")] == [0, 0]
    assert report("reference", tap, "--req", "hot").rows["logprobs"] == TOKENS


@pytest.mark.parametrize(
    ("model", "level", "dtype"),
    [
        ("moe", "deep", "float32"),
        ("moe", "deep", "bfloat16"),
        ("mla", "deep", "float32"),
        ("mamba", "deep", "float32"),
        ("gdn", "deep", "float32"),
        ("gemma", "ops", "float32"),
    ],
)
def test_every_family_matches_its_reference(engines, tap, report, model, level, dtype):
    serve(engines, tap, model, level, [Request("one", list(range(40, 60)), {"max_tokens": 5})], engine={"dtype": dtype})
    result = report("reference", tap)
    assert (result.code, result.faults, result.rows["rows"]) == (0, [], 24)
    assert "lay it out" not in result.unchecked
    assert not re.search(r"\b(kv|resid|moe.route)\b", result.unchecked)


def test_a_recurrent_layer_is_named_at_light_although_few_rows_have_its_state(engines, tmp_path, report):
    asked = [Request("one", list(range(40, 52)), {"max_tokens": 3})]
    serve(engines, tmp_path / "good", "gdn", "light", asked)
    serve(
        engines,
        tmp_path / "bad",
        "gdn",
        "light",
        asked,
        setup=Flaw("scale", "layers.0.linear_attn.in_proj_ba", 2).setup,
    )
    assert report("diff", tmp_path / "good", tmp_path / "bad").first("checkpoint") == ("L0.state",)
    assert report("reference", tmp_path / "bad").first("checkpoint") == ("L1.kv",)


def test_glm5next_matches_its_reference(tmp_path, tap, report):
    with Engines(tmp_path, torchvision=True) as engines:
        serve(engines, tap, "kda", asked=[Request("one", list(range(40, 52)), {"max_tokens": 3})])
    result = report("reference", tap)
    assert (result.code, result.faults, result.rows["rows"]) == (0, [], 14)
    assert not re.search(r"lay it out|resid|embed", result.unchecked)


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


@pytest.fixture(scope="module")
def pretrained(engines, tmp_path_factory):
    """Ten prompts, each with 64 tokens decoded in bfloat16: the tap, and the whole sequences."""
    from transformers import AutoTokenizer

    folder, prompts = tmp_path_factory.mktemp("pretrained"), AutoTokenizer.from_pretrained(SMOL)(list(QUESTIONS))
    asked = [Request(str(n), p, {"max_tokens": 64, "logprobs": None}) for n, p in enumerate(prompts.input_ids)]
    served = serve(engines, folder, SMOL, asked=asked, engine={"dtype": "bfloat16"})
    return folder, [request.prompt + served.tokens[request.id] for request in asked]


def test_a_pretrained_model_in_bfloat16_matches_and_shows_its_prompts(pretrained, cli, tmp_path):
    folder, sequences = pretrained
    result = cli("reference", folder, "--json", "--html", tmp_path / "page.html")
    assert (result.code, result.faults, len(sequences)) == (0, [], 10)
    assert result.rows["rows"] == sum(len(tokens) - 1 for tokens in sequences)
    assert result.rows["logprobs"] > 600
    assert result.json["prompts"][0]["text"] == "Explain why the sky is blue."
    assert "Divergence against noise" in (tmp_path / "page.html").read_text()


def test_a_quarter_too_much_in_a_pretrained_model_in_bfloat16(engines, pretrained, tap, report):
    """vLLM's native code rounds differently from the good run's in every layer."""
    folder, sequences = pretrained
    asked = [Request(str(n), tokens[:24], {"max_tokens": 1}) for n, tokens in enumerate(sequences[:2])]
    engine = {"dtype": "bfloat16", "hf_overrides": {"architectures": ["MistralForCausalLM"]}}
    serve(engines, tap, SMOL, asked=asked, engine=engine, setup=Flaw("scale", "layers.17.mlp", 1.25).setup)
    for result in (report("diff", folder, tap), report("reference", tap)):
        assert (result.code, *result.first("checkpoint", "last_good")) == (1, "L17.mlp.out", "L17.mlp.in")
        assert result.findings[0]["evidence"]["pattern"]["factor"] == pytest.approx(1.25, abs=0.01)
