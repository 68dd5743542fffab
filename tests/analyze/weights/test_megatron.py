"""Real transformers models, laid out as Megatron-Core saves them."""

import argparse
import io
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.analyze.weights import made, tiny

pytestmark = pytest.mark.slow

HEADS, GROUPS, HEAD, VOCABULARY = 6, 2, 4, 50
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "mixtral": {"num_local_experts": 3},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each family's folder, and its state dict in memory, where experts are fused."""
    from transformers import AutoConfig, AutoModelForCausalLM

    found = {}
    for family, settings in FAMILIES.items():
        sizes = {"hidden_size": 18, "intermediate_size": 20, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
        heads = {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS, "head_dim": HEAD}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **heads, **settings))
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter)
        model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp(family))
        found[family] = folder, model.state_dict()
    return found


def megatron_layer(hf):
    layer = {
        "self_attention.linear_qkv.layer_norm_weight": hf["input_layernorm.weight"],
        "self_attention.linear_proj.weight": hf["self_attn.o_proj.weight"],
    }
    for leaf in ("weight", "bias"):
        if f"self_attn.q_proj.{leaf}" in hf:
            by_group = [hf[f"self_attn.{x}_proj.{leaf}"].unflatten(0, (GROUPS, -1)) for x in "qkv"]
            layer[f"self_attention.linear_qkv.{leaf}"] = torch.cat(by_group, 1).flatten(0, 1)
    if "self_attn.q_norm.weight" in hf:
        layer |= {f"self_attention.{x}_layernorm.weight": hf[f"self_attn.{x}_norm.weight"] for x in "qk"}
    if "mlp.gate.weight" in hf:
        return layer | {
            "pre_mlp_layernorm.weight": hf["post_attention_layernorm.weight"],
            "mlp.router.weight": hf["mlp.gate.weight"],
            "mlp.experts.experts.linear_fc1.weight": hf["mlp.experts.gate_up_proj"],
            "mlp.experts.experts.linear_fc2.weight": hf["mlp.experts.down_proj"],
        }
    return layer | {
        "mlp.linear_fc1.layer_norm_weight": hf["post_attention_layernorm.weight"],
        "mlp.linear_fc1.weight": torch.cat([hf["mlp.gate_proj.weight"], hf["mlp.up_proj.weight"]]),
        "mlp.linear_fc2.weight": hf["mlp.down_proj.weight"],
    }


def megatron_state(hf, stacked=True):
    prefix_keys = [f"model.layers.{number}." for number in range(2)]
    layers = [megatron_layer({k.removeprefix(p): v for k, v in hf.items() if k.startswith(p)}) for p in prefix_keys]
    state = {"decoder.final_layernorm.weight": hf["model.norm.weight"]}
    state["embedding.word_embeddings.weight"] = torch.cat([hf["model.embed_tokens.weight"], made.randn(14, 18)])
    if not torch.equal(hf["lm_head.weight"], hf["model.embed_tokens.weight"]):
        state["output_layer.weight"] = torch.cat([hf["lm_head.weight"], made.randn(14, 18)])
    state["decoder.layers.mlp.linear_fc1._extra_state/shard_0_2"] = io.BytesIO(b"pickled")
    if stacked:
        return state | {f"decoder.layers.{key}": torch.stack([layer[key] for layer in layers]) for key in layers[0]}
    return state | {f"decoder.layers.{n}.{key}": t for n, layer in enumerate(layers) for key, t in layer.items()}


def save(folder, state, args=True):
    made.distributed(folder, state)
    settings = {"num_attention_heads": HEADS, "group_query_attention": True, "num_query_groups": GROUPS}
    made.pt(folder / "common.pt", {"args": argparse.Namespace(**settings, vocab_size=VOCABULARY)} if args else {})
    return folder


def named(outcome):
    return {finding["tensor"]: finding["evidence"].get("pattern") for finding in outcome.faults}


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_faithful_export_is_clean(weights, models, tmp_path, family, stacked):
    folder, hf = models[family]
    megatron = save(tmp_path / "megatron", megatron_state(hf, stacked), args=stacked)
    for paths in ((megatron, folder), (folder, megatron)):
        outcome = weights("diff", *paths)
        assert (outcome.code, outcome.json["tensors_compared"]) == (0, len(load_file(folder / "model.safetensors")))


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_change_in_any_tensor_is_named_as_hugging_face_does(weights, models, tmp_path, family):
    folder, hf = models[family]
    changed = load_file(folder / "model.safetensors")
    for tensor in changed.values():
        tensor.view(torch.int16).view(-1)[-1] ^= 1
    outcome = weights("diff", made.safetensors(tmp_path / "hf", changed), save(tmp_path / "m", megatron_state(hf)))
    found = {f["tensor"]: (f["evidence"]["differing"], f["evidence"]["index"]) for f in outcome.faults}
    assert found == {name: (1, [n - 1 for n in tensor.shape]) for name, tensor in changed.items()}


@pytest.mark.parametrize("flipped", [False, True])
def test_fused_experts_under_a_language_model_prefix(weights, models, tmp_path, flipped):
    _, hf = models["qwen3_moe"]
    megatron = save(tmp_path / "m", {f"language_model.{name}": t for name, t in megatron_state(hf).items()})
    theirs = {
        name.replace("model.", "model.language_model."): (t.mT if flipped and t.ndim == 3 else t).clone()
        for name, t in hf.items()
    }
    assert weights("diff", megatron, made.safetensors(tmp_path / "same", theirs)).code == 0
    theirs[name := "model.language_model.layers.1.mlp.experts.gate_up_proj"][2, 15, 17] += 1
    (finding,) = weights("diff", megatron, made.safetensors(tmp_path / "other", theirs)).faults
    assert (finding["tensor"], finding["evidence"]["index"]) == (name, [2, 15, 17])


def test_experts_and_gates_saved_one_by_one(weights, models, tmp_path):
    folder, hf = models["qwen3_moe"]
    state = megatron_state(hf, stacked=False)
    for name in [name for name in state if ".experts." in name]:
        for number, expert in enumerate(state.pop(name)):
            one = name.replace("experts.linear", f"experts.{number}.linear")
            state |= (
                dict(zip((f"{one}_w", f"{one}_v"), expert.chunk(2), strict=True)) if "fc1" in name else {one: expert}
            )
    singles = save(tmp_path / "singles", state)
    assert weights("diff", singles, folder).code == 0
    assert weights("diff", singles, save(tmp_path / "stacked", megatron_state(hf))).code == 0


def test_an_output_gate(weights, models, tmp_path):
    _, hf = models["llama"]
    state, hf, gate = megatron_state(hf, stacked=False), dict(hf), made.randn(HEADS * HEAD, 18)
    q, k, v = (hf[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv")
    fused = torch.cat([part.view(GROUPS, -1, 18) for part in (q, gate, k, v)], 1).flatten(0, 1)
    state["decoder.layers.0.self_attention.linear_qkv.weight"] = fused
    hf["model.layers.0.self_attn.q_proj.weight"] = torch.cat([x.view(HEADS, HEAD, 18) for x in (q, gate)], 1).flatten(
        0, 1
    )
    assert weights("diff", save(tmp_path / "m", state), made.safetensors(tmp_path / "hf", hf)).code == 0


def test_conversion_mistakes_are_named(weights, models, tmp_path):
    _, hf = models["llama"]
    state = megatron_state(hf)
    gate, up = (f"model.layers.1.mlp.{x}_proj.weight" for x in ("gate", "up"))
    qkv = [f"model.layers.0.self_attn.{x}_proj.weight" for x in "qkv"]
    cut = state["decoder.layers.self_attention.linear_qkv.weight"][0].split([len(hf[name]) for name in qkv])
    wrong = hf | {gate: hf[up], up: hf[gate]} | dict(zip(qkv, cut, strict=True))
    del wrong["model.norm.weight"]
    outcome = weights("diff", save(tmp_path / "m", state), made.safetensors(tmp_path / "hf", wrong))
    assert named(outcome) == {gate: "swapped", up: "swapped", "model.norm.weight": None} | dict.fromkeys(
        qkv, "qkv_interleaved"
    )


def test_what_cannot_be_mapped_is_listed_and_not_clean(weights, models, tmp_path):
    _, hf = models["llama"]
    extra = made.randn(2, 5)
    megatron = save(tmp_path / "m", megatron_state(hf) | {"decoder.layers.mixer.A_log": extra})
    theirs = made.safetensors(tmp_path / "hf", hf | {f"model.layers.{n}.ssm.A": extra[n] for n in range(2)})
    outcome = weights("diff", megatron, theirs)
    listed = {re.sub(r"\d", "N", entry["tensor"]) for entry in outcome.json["not_compared"]}
    assert (outcome.code, listed) == (3, {"decoder.layers.N.mixer.A_log", "model.layers.N.ssm.A"})
    rule = r"decoder\.layers\.(\d+)\.mixer\.A_log=model.layers.\1.ssm.A"
    assert [weights("diff", *paths, "--map", rule).code for paths in ((megatron, theirs), (theirs, megatron))] == [0, 0]


@pytest.mark.parametrize(("rows", "code"), [(128, 0), (VOCABULARY - 1, 1)])
def test_an_export_may_pad_more_but_not_drop_a_token(weights, tmp_path, rows, code):
    w = made.randn(128, 18)
    megatron = save(tmp_path / "m", {"embedding.word_embeddings.weight": w[:64]})
    theirs = made.export(tmp_path / "hf", {"model.embed_tokens.weight": w[:rows]}, {"vocab_size": rows})
    assert weights("diff", megatron, theirs).code == code


def test_query_groups_are_never_guessed(weights, models, tmp_path):
    _, hf = models["llama"]
    outcome = weights(
        "diff", save(tmp_path / "m", megatron_state(hf), args=False), made.safetensors(tmp_path / "hf", hf)
    )
    assert outcome.code == 3 and "query groups" in outcome.findings[0]["message"]


def test_a_lost_layer_is_not_excused_by_a_vision_tensor(weights, models, tmp_path):
    _, hf = models["llama"]
    theirs = {name: t for name, t in hf.items() if ".1." not in name} | {"visual.blocks.1.w": made.randn(2)}
    outcome = weights("diff", save(tmp_path / "m", megatron_state(hf)), made.safetensors(tmp_path / "hf", theirs))
    assert set(outcome.json["only_in_a"]) == {name for name in hf if ".1." in name}


def within(tensors, prefix):
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


@pytest.mark.parametrize("in_sections", [True, False])
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text"])
def test_gated_deltanet(weights, saved, tmp_path, family, in_sections):
    prefix, folder = "model.layers.0.linear_attn.", saved(family)
    tiny.rewrite(folder, lambda held: {n: torch.randn_like(t) for n, t in held.items() if n.startswith(prefix)})
    hf = within(tiny.tensors(folder), prefix)
    if family == "qwen3_next":  # as its fix_query_key_value_ordering cuts them
        by_head = [hf[f"in_proj_{x}.weight"].unflatten(0, (2, -1)) for x in ("qkvz", "ba")]
        parts = [part.flatten(0, 1) for part in (*by_head[0].split([4, 4, 12, 12], 1), *by_head[1].split(2, 1))]
    else:
        parts = [*hf["in_proj_qkv.weight"].split([8, 8, 24]), *(hf[f"in_proj_{x}.weight"] for x in "zba")]
    state = {name: hf[name] for name in ("A_log", "dt_bias", "out_proj.weight")}
    for module, sections in (("in_proj", parts), ("conv1d", hf["conv1d.weight"].split([8, 8, 24]))):
        names = [f"{module}.weight.{name}" for name in ("query", "key", "value", "z", "beta", "alpha")]
        state |= dict(zip(names, sections, strict=False)) if in_sections else {f"{module}.weight": torch.cat(sections)}

    def outcome(name, norm, **args):
        ours = {f"decoder.layers.0.self_attention.{key}": t for key, t in (state | {"out_norm.weight": norm}).items()}
        ours["embedding.word_embeddings.weight"] = made.randn(2, 2)
        made.pt(made.distributed(tmp_path / name, ours) / "common.pt", {"args": argparse.Namespace(**args)})
        return weights("diff", tmp_path / name, folder, "--only", "linear_attn")

    centered = outcome("centered", hf["norm.weight"] - 1, layernorm_zero_centered_gamma=True)
    assert (centered.code, centered.json["tensors_compared"], centered.kinds) == (0, len(hf), ["zero_centered"])
    assert outcome("plain", hf["norm.weight"]).code == 0
    copied = outcome("copied", hf["norm.weight"], layernorm_zero_centered_gamma=True)
    assert named(copied) == {f"{prefix}norm.weight": "one_plus_w"}


@pytest.mark.parametrize("inner", ["transformer_layer", "mtp_model_layer"])
@pytest.mark.parametrize(
    ("layer", "around"),
    [
        ("model.layers.2", [f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]),
        ("mtp.layers.0", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]),
    ],
)
def test_a_layer_for_multi_token_prediction(weights, models, tmp_path, inner, layer, around):
    _, hf = models["qwen3_moe"]
    extra = {name: torch.randn_like(t) for name, t in within(hf, "model.layers.0.").items()}
    state = megatron_state(hf) | {f"mtp.layers.0.{inner}.{name}": t for name, t in megatron_layer(extra).items()}
    theirs = hf | {f"{layer}.{name}": t for name, t in extra.items()}
    for ours, name in zip(("enorm", "hnorm", "eh_proj", "final_layernorm"), around, strict=True):
        state[f"mtp.layers.0.{ours}.weight"] = theirs[f"{name}.weight"] = made.randn(18)
    if layer == "model.layers.2":
        theirs[f"{layer}.embed_tokens.weight"] = hf["model.embed_tokens.weight"]
        theirs[f"{layer}.shared_head.head.weight"] = hf["lm_head.weight"]
    megatron = save(tmp_path / "m", state)
    outcome = weights("diff", megatron, made.safetensors(tmp_path / "same", theirs))
    assert (outcome.code, outcome.json["tensors_compared"]) == (0, len(theirs))
    first, second = (f"{name}.weight" for name in around[:2])
    swapped = made.safetensors(tmp_path / "swapped", theirs | {first: theirs[second], second: theirs[first]})
    assert named(weights("diff", megatron, swapped)) == {first: "swapped", second: "swapped"}
