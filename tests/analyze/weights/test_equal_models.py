"""`diff` on one model in two spellings, and on models that only look alike."""

import json
import re

import pytest
import torch

from tests.analyze.weights import made, tiny
from tests.analyze.weights.made import randn, small_model
from tests.analyze.weights.tiny import configure, drop, found, rewrite

pytestmark = pytest.mark.slow

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "vlm"])
def test_a_lightning_modules_state_dict_equals_the_export(weights, saved, tmp_path, family):
    state = {f"llm.{name}": t for name, t in tiny.build(family).state_dict().items()}
    paths = made.pt(tmp_path / "last.ckpt", {"state_dict": state, "epoch": 1}), saved(family)
    assert found(weights("diff", *paths)) == found(weights("diff", *reversed(paths))) == []


@pytest.mark.parametrize("flipped", [False, True])
def test_one_value_of_a_fused_expert(weights, saved, tmp_path, flipped):
    state = {name: t.mT if flipped and t.ndim == 3 else t for name, t in tiny.build("mixtral").state_dict().items()}
    name = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    folder = rewrite(saved("mixtral"), lambda held: held[name][3, 5].add_(1))
    (finding,) = weights("diff", made.pt(tmp_path / "w", state), folder).faults
    assert (finding["tensor"], finding["evidence"]["index"]) == (name, [3, 5])


def test_a_base_model_with_its_old_buffers(weights, saved):
    buffers = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.rotary_emb.inv_freq": torch.ones(4)}
    old = rewrite(saved("gpt2"), lambda held: {n.removeprefix("transformer."): t for n, t in held.items()} | buffers)
    outcome = weights("diff", old, saved("gpt2"))
    assert (outcome.code, sorted(outcome.json["ignored"]["buffers"])) == (0, sorted(buffers))
    assert found(weights("diff", old, drop(saved("gpt2"), "0.attn.c_attn.bias"))) == [
        ("one_sided_tensor", "h.0.attn.c_attn.bias")
    ]


def test_two_modules_are_not_taken_for_each_other(diff):
    w = randn(4, 4)
    assert diff({"encoder.weight": w}, {"decoder.weight": w}).code == 1


def test_a_prefix_in_an_export_is_said(weights, saved):
    outcome = weights("diff", saved(), rewrite(saved(), lambda held: {f"_orig_mod.{n}": t for n, t in held.items()}))
    assert (outcome.code, outcome.kinds) == (0, ["leftover_prefix"])


def as_meta(tensors):
    """The inverse of transformers' conversion of Llama's weights."""
    names = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn": "attention"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward"}
    names |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"} | {f"{x}_proj": f"w{x}" for x in "qkvo"}
    return {
        re.sub("|".join(map(re.escape, names)), lambda match: names[match[0]], name): (
            t.view(-1, 2, 4, 32).transpose(1, 2).reshape(t.shape) if re.search("[qk]_proj", name) else t
        )
        for name, t in tensors.items()
    }


@pytest.mark.parametrize("save", [made.safetensors, made.distributed])
def test_metas_names_and_rotary_order(weights, saved, tmp_path, save):
    meta = as_meta(tiny.tensors(folder := saved()))
    path = save(tmp_path / "meta", meta | {"freqs_cis": torch.ones(4)})
    assert found(weights("diff", path, folder)) == found(weights("diff", folder, path)) == []
    name = "model.layers.1.self_attn.k_proj.weight"
    rewrite(folder, lambda held: held | {name: meta["layers.1.attention.wk.weight"]})
    (finding,) = weights("diff", path, folder).faults
    assert (finding["tensor"], finding["evidence"]["pattern"]) == (name, "rotary_order")
    (folder / "config.json").unlink()
    assert weights("diff", path, folder).code == 3


def test_mistrals_folder_is_held_to_its_params(weights, saved, tmp_path):
    made.safetensors(tmp_path / "m" / "consolidated", as_meta(tiny.tensors(saved())))
    params = {
        "dim": 32,
        "n_layers": 3,
        "head_dim": 8,
        "hidden_dim": 64,
        "n_heads": 4,
        "n_kv_heads": 2,
        "vocab_size": 96,
    }
    (tmp_path / "m" / "params.json").write_text(json.dumps(params))
    assert weights("verify", tmp_path / "m").kinds == []
    assert weights("verify", configure(tmp_path / "m", "params.json", n_layers=4)).kinds == ["missing_layer"]


def test_constant_tensors_are_never_swapped_or_moved(diff):
    ones, zeros, w = torch.ones(8), torch.zeros(8), randn(8)
    outcome = diff({"x": ones, "y": zeros, "z": w}, {"x": zeros, "y": ones, "z": zeros})
    assert [finding["evidence"]["other_tensor"] for finding in outcome.faults] == [None] * 3


def test_a_lost_embedding_is_not_tying(weights, saved):
    lost = rewrite(saved("qwen2"), lambda held: held.update({HEAD: held.pop(EMBED)}))
    assert weights("diff", saved("qwen2"), lost).code == 0
    configure(lost, tie_word_embeddings=False)
    assert found(weights("diff", saved("qwen2"), lost)) == [("one_sided_tensor", EMBED)]


@pytest.mark.parametrize(("added", "code"), [([], 0), (["<eos>"], 1)])
def test_cut_tokens_are_not_padding(weights, saved, added, code):
    padded = rewrite(saved("qwen2"), lambda held: held | {EMBED: torch.cat([held[EMBED], randn(32, 32)])})
    assert (
        weights("diff", tiny.add_tokenizer(configure(padded, vocab_size=128), 96, added), saved("qwen2")).code == code
    )


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rms_norm_eps": 0.1}, ["rms_norm_eps"]),
        ({"rope_parameters": ..., "rope_theta": 5e5}, ["rope_theta"]),
        ({"rope_parameters": ..., "rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 2}}, ["rope_type"]),
        ({"rope_parameters": ..., "rope_theta": 1e4, "rope_scaling": None, "transformers_version": "4.40"}, []),
    ],
)
def test_settings_that_differ_are_a_note(weights, saved, settings, named):
    outcome = weights("diff", saved(), configure(saved(), **settings))
    assert (outcome.code, [key for finding in outcome.findings for key in finding["evidence"]["settings"]]) == (
        0,
        named,
    )


def test_only(diff):
    a = small_model()
    b = a | {HEAD: randn(21, 8), "extra": randn(2)}
    outcome = diff(a, b, "--only", r"layers\.0")
    assert (outcome.code, outcome.json["tensors_compared"]) == (0, 3) and "--only leaves out 4" in outcome.unchecked
    assert found(diff(a, b, "--only", "head|extra")) == [("values_differ", HEAD), ("one_sided_tensor", "extra")]
    assert "matches no tensor" in diff(a, b, "--only", "nothing").err
    assert "not a regular expression" in diff(a, b, "--only", "(").err
