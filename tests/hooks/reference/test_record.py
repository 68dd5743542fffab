"""The context manager that records a transformers model, and `reference` on what it records."""

import json
from functools import cache

import pytest
import torch

from fixtures.flaws import Flaw
from tapreport.hooks.reference import record

pytestmark = pytest.mark.slow

LINES = [[5, 9, 200, 17, 33, 8, 1, 77], [40, 41, 42, 43, 44]]
ROWS = sum(map(len, LINES))


def build(name="llama"):
    from fixtures import models

    return models.build(name)


def one_by_one(model, folder, lines=LINES, **options):
    with record(model, folder, **options), torch.no_grad():
        for line in lines:
            model(torch.tensor([line]))
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return cache(lambda name="llama": one_by_one(build(name), tmp_path_factory.mktemp(name)))


def padded(left):
    pads = [[0] * (len(LINES[0]) - len(line)) for line in LINES]
    join = (lambda pad, line: pad + line) if left else (lambda pad, line: line + pad)
    ids = torch.tensor([join(pad, line) for pad, line in zip(pads, LINES, strict=True)])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


PACKED = {
    "input_ids": torch.tensor([LINES[0] + LINES[1]]),
    "position_ids": torch.tensor([[*range(len(LINES[0])), *range(len(LINES[1]))]]),
    "use_cache": False,
}


@pytest.mark.parametrize("batch", [padded(False), padded(True), PACKED], ids=["right", "left", "packed"])
def test_a_trainers_batch_is_unchanged_and_matches_single_sequences(plain, tap, report, batch):
    def train():
        model.zero_grad()
        output = model(**batch, labels=batch["input_ids"])
        output.loss.backward()
        return output.logits, model.model.embed_tokens.weight.grad.clone()

    model = build().train()
    model.gradient_checkpointing_enable()
    before = train()
    with record(model, tap):
        during = train()
    assert all(map(torch.equal, before, during))
    assert not any("forward" in vars(each) or each._forward_pre_hooks for each in model.modules())
    result = report("diff", plain(), tap)
    assert (result.code, result.rows["rows"], result.rows["logprobs"]) == (0, ROWS, ROWS)
    assert report(tap).faults == []


@pytest.mark.parametrize(("name", "beams"), [("llama", 3), ("gemma", 1), ("mla", 1)])
def test_generation_follows_its_cache(tmp_path, tap, report, name, beams):
    model = build(name)
    with record(model, tap):
        model.generate(torch.tensor(LINES[:1]), max_new_tokens=6, num_beams=beams, do_sample=False)
    model.save_pretrained(tmp_path / "model")
    result = report("reference", tap, "--model", tmp_path / "model")
    assert (result.code, result.rows["rows"], result.unchecked) == (0, beams * (len(LINES[0]) + 5), "")


def test_autocast_sets_the_noise(plain, tap, report):
    model = build()
    with record(model, tap), torch.autocast("cpu", torch.bfloat16):
        model(**padded(False))
    result = report("diff", plain(), tap)
    assert (result.code, result.json["bad"]["dtype"]) == (0, "bfloat16")


def test_sharp_attention_is_no_fault(tmp_path, report):
    """Large biases on q and k, as Qwen2 has in its first layer, magnify their rounding many times."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.Qwen2Config(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.05)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for projection in (model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj):
        projection.bias.data.view(-1, 64)[:, 30:32] = 30
    lines = [list(range(3, 200, 3))]
    exact = one_by_one(model, tmp_path / "exact", lines)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = one_by_one(model, tmp_path / "rounded", lines)
    assert report("diff", exact, rounded).code == 0


@pytest.mark.parametrize(
    ("name", "flaw", "checkpoint", "pattern"),
    [
        ("llama", Flaw("scale", "lm_head", 1.25), "logits", "temperature"),
        ("llama", Flaw("scale", "embed_tokens", 2), "embed", "scaled"),
        ("mla", Flaw("reverse", "layers.1.self_attn"), "L1.attn.out", "permuted"),
        ("moe", Flaw("swap_gate_and_up", "layers.1.mlp.gate"), "L1.moe.router", "swapped_halves"),
        ("mamba", Flaw("scale", "layers.0.mamba", float("nan")), "L0.attn.out", "nonfinite"),
    ],
)
def test_a_flaw_in_any_family(plain, tap, report, name, flaw, checkpoint, pattern):
    model = build(name)
    flaw.inject(model)
    one_by_one(model, tap, dumps=True)
    result = report("diff", one_by_one(build(name), tap.with_name("good"), dumps=True), tap)
    assert (*result.first("checkpoint"), result.findings[0]["evidence"]["pattern"]["name"]) == (checkpoint, pattern)
    assert report("diff", plain(name), tap).first("checkpoint") == (checkpoint,)


def test_what_cannot_be_recorded_is_said_and_the_model_goes_on(plain, tap, report):
    model = build()
    with record(model, tap, max_rows=6):
        model(inputs_embeds=torch.zeros(1, 3, 128))
        model(torch.tensor(LINES[:1]))
    result = report("diff", plain(), tap)
    assert (result.code, result.rows["rows"]) == (3, 6)
    assert all(words in json.dumps(result.findings) for words in ("inputs_embeds", "max_rows=6"))
    with pytest.raises(ValueError, match="not a transformers model"), record(torch.nn.Linear(1, 1), tap):
        pass


def test_a_reference_that_cannot_be_used_is_named(plain, tmp_path, cli):
    from safetensors.torch import load_file, save_file

    for name in ("whole", "partial", "remote"):
        build().save_pretrained(tmp_path / name)
    weights = load_file(tmp_path / "whole/model.safetensors")
    save_file({k: v for k, v in weights.items() if "layers.3" not in k}, tmp_path / "partial/model.safetensors")
    remote = {"model_type": "unheard", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "remote/config.json").write_text(json.dumps(remote))
    (tmp_path / "remote/code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name, flags, words in [
        ("absent", [], "--model"),
        ("partial", [], "lacks 9 of the weights"),
        ("remote", [], "--trust-remote-code"),
        ("whole", ["--device", "abacus"], "--device abacus"),
    ]:
        result = cli("reference", plain(), "--model", tmp_path / name, *flags)
        assert (result.code, words in result.err, "Traceback" in result.err) == (2, True, False), result.err
    assert not (tmp_path / "ran").exists()
    assert cli("reference", plain(), "--req", "nobody").code == 2
    matched = cli("reference", plain(), "--model", tmp_path / "whole")
    assert (matched.code, "prompt: 5 9 200 17" in matched.out) == (0, True)


def reroute(model, rows):
    """Sends some rows of the second layer to other experts, and leaves the router's logits alone."""

    def hook(module, args, output):
        output[2][rows] = (output[2][rows] + 1) % 4

    model.model.layers[1].mlp.gate.register_forward_hook(hook)
    return model


def test_routes_in_sixteen_bits(tmp_path, report):
    lines = [list(range(3, 200, 3))]
    exact, rounded, one, every = (
        one_by_one(model, tmp_path / str(n), lines)
        for n, model in enumerate(
            [build("moe"), *(reroute(build("moe").bfloat16(), rows) for rows in ([], [20], slice(None)))]
        )
    )
    assert (report("diff", exact, rounded).code, "route_flip" in report("diff", exact, one).kinds) == (0, True)
    assert report("diff", exact, one).faults == []  # after rounding, it cannot be told from a tie
    assert report("diff", rounded, one).first("severity", "checkpoint", "pos") == ("fault", "L1.moe.route", 20)
    assert report("diff", exact, every).first("severity", "checkpoint") == ("fault", "L1.moe.route")


@pytest.mark.parametrize(("lines", "severity"), [(1, "fault"), (24, "note")])
def test_one_flipped_route_in_float32_is_a_tie_only_among_many(tmp_path, report, lines, severity):
    ids = torch.randint(256, (lines, 120), generator=torch.Generator().manual_seed(0))
    models = build("moe"), reroute(build("moe"), [20])
    models[1].set_attn_implementation("eager")  # which rounds differently
    for name, model in zip("ab", models, strict=True):
        with record(model, tmp_path / name), torch.no_grad():
            model(ids)
    assert report("diff", tmp_path / "a", tmp_path / "b").first("severity", "checkpoint") == (severity, "L1.moe.route")
