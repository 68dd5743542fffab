"""`verify` against the config, on folders that transformers and PEFT wrote."""

import json
import random

import pytest
import torch

from tests.analyze.weights import made, tiny
from tests.analyze.weights.tiny import configure, drop, found, rewrite

pytestmark = pytest.mark.slow

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
EVERY_FAMILY = [*tiny.FAMILIES, "vlm", "t5"]


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_healthy_model_is_clean(weights, saved, family):
    outcome = weights("verify", saved(family), "--scan-finite")
    assert found(outcome) == [] and outcome.rows.keys() >= {"layers", "shapes", "head"}


def test_the_rigs_models_are_clean(weights, tmp_path):
    from fixtures import models

    folders = [models.save(name, tmp_path)["model"] for name in models.RECIPES]
    assert [found(weights("verify", folder, "--scan-finite")) for folder in folders] == [[]] * len(folders)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_lost_layer(weights, saved, family):
    outcome = weights("verify", drop(saved(family), "layers.1.", ".h.1.", "encoder.block.1."))
    assert outcome.kinds[0] == "missing_layer" and outcome.findings[0]["evidence"]["layers"][0].endswith(".1")


@pytest.mark.parametrize("family", ["llama", "phi", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_any_lost_or_cut_tensor_of_a_layer_is_named(weights, saved, family):
    folder = saved(family)
    whole = tiny.tensors(folder)
    for name in [name for name in whole if ".1." in name and (".experts." not in name or ".1.mlp.experts.1." in name)]:
        rewrite(folder, lambda _, name=name: {key: t for key, t in whole.items() if key != name})
        assert ("missing_tensor", name) in found(weights("verify", folder))
        if family in ("llama", "phi", "gpt2"):
            rewrite(folder, lambda _, name=name: whole | {name: whole[name][:-1]})
            assert found(weights("verify", folder)) == [("wrong_shape", name)]


@pytest.mark.parametrize("module", ["self_attn.k_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj"])
def test_a_tensor_that_every_layer_lost(weights, saved, module):
    assert found(weights("verify", drop(saved(), module))) == [("missing_tensor", f"model.layers.0.{module}.weight")]


@pytest.mark.parametrize(
    ("family", "setting", "value", "kind"),
    [
        ("llama", "num_hidden_layers", 2, "extra_layer"),
        ("llama", "num_hidden_layers", 1 << 40, "missing_layer"),
        ("llama", "num_hidden_layers", "3", "bad_config"),
        ("gpt2", "n_layer", 4, "missing_layer"),
        ("t5", "num_decoder_layers", 3, "missing_layer"),
        ("llama", "intermediate_size", 128, "wrong_shape"),
        ("llama", "num_key_value_heads", 4, "wrong_shape"),
        ("llama", "hidden_size", 16, "wrong_shape"),
        ("llama", "vocab_size", 97, "wrong_shape"),
        ("qwen2", "vocab_size", 90, "wrong_shape"),
        ("phi3", "num_attention_heads", 2, "wrong_shape"),
        ("deepseek_v3", "kv_lora_rank", 11, "wrong_shape"),
        ("qwen3_moe", "moe_intermediate_size", 12, "wrong_shape"),
        ("mixtral", "num_local_experts", 8, "missing_expert"),
        ("mixtral", "num_local_experts", 2, "extra_expert"),
        ("gpt_oss", "num_local_experts", 8, "wrong_shape"),
    ],
)
def test_a_setting_that_does_not_fit_is_named(weights, saved, family, setting, value, kind):
    first = weights("verify", configure(saved(family), **{setting: value})).faults[0]
    assert first["kind"] == kind and setting in first["message"]


@pytest.mark.parametrize(
    ("family", "module", "kind"),
    [
        ("mixtral", ".experts.", "missing_expert"),
        ("gpt_oss", ".experts.", "missing_expert"),
        ("llama", ".mlp.", "missing_tensor"),
    ],
)
def test_a_module_that_every_layer_lost(weights, saved, family, module, kind):
    assert weights("verify", drop(saved(family), module)).kinds == [kind]


def test_layers_for_multi_token_prediction_are_not_extra(weights, saved):
    assert found(weights("verify", configure(saved(), num_hidden_layers=2, num_nextn_predict_layers=1))) == []


def test_custom_code_may_read_a_size_otherwise(weights, saved):
    folder = configure(saved(), intermediate_size=128, auto_map={"AutoModel": "own.Model"})
    outcome = weights("verify", folder)
    assert (outcome.code, set(outcome.kinds)) == (0, {"wrong_shape"})
    assert weights("verify", configure(folder, hidden_size=16)).code == 1


def test_a_config_of_another_library_is_not_applied(weights, tmp_path):
    network = torch.nn.ModuleDict({"layers": torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())})
    outcome = weights("verify", made.export(tmp_path / "w", network.state_dict(), {"num_layers": 2, "hidden_size": 4}))
    assert outcome.code == 0 and "model: no config" in outcome.unchecked


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", EMBED),
        ("qwen2", EMBED),
        ("llama", "model.norm.weight"),
        ("llama", HEAD),
        ("phi", HEAD),
        ("phi", "model.final_layernorm.weight"),
        ("vlm", HEAD),
        ("gpt2", "transformer.wte.weight"),
        ("gpt_neox", "embed_out.weight"),
    ],
)
def test_what_lies_around_the_layers(weights, saved, family, name):
    assert found(weights("verify", drop(saved(family), name))) == [("missing_tensor", name)]


def test_a_config_that_does_not_say_whether_it_ties(weights, saved):
    untied, tied = (
        configure(drop(saved(family), HEAD), tie_word_embeddings=...) for family in ("llama", "gemma3_text")
    )
    assert found(weights("verify", untied)) == [("missing_tensor", HEAD)]
    outcome = weights("verify", tied)
    assert outcome.code == 0 and "does not say whether it is tied" in outcome.unchecked


def test_a_tied_head_that_is_stored_and_differs_is_a_note(weights, saved):
    folder = configure(saved(), tie_word_embeddings=True)
    outcome = weights("verify", folder, "--scan-finite")
    assert (outcome.code, outcome.kinds) == (0, ["untied_head"])
    assert weights("verify", rewrite(folder, lambda held: held | {HEAD: held[EMBED]}), "--scan-finite").kinds == []


def test_a_lost_vision_tower(weights, saved):
    assert "vision tower" in weights("verify", drop(saved("vlm"), "visual.")).faults[0]["message"]


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "base_model.model.", "model.", "policy."])
def test_a_leftover_prefix_is_one_fault(weights, saved, prefix):
    outcome = weights("verify", rewrite(saved(), lambda held: {prefix + name: t for name, t in held.items()}))
    assert outcome.kinds == ["leftover_prefix"] and outcome.findings[0]["message"].startswith(prefix)


@pytest.mark.parametrize(
    ("words", "added", "code"), [(90, ["<eos>"], 0), (96, ["<eos>"], 1), (97, [], 1), (96, ["<image_soft_token>"], 0)]
)
def test_the_tokenizer_must_fit_the_embedding(weights, saved, words, added, code):
    outcome = weights("verify", tiny.add_tokenizer(saved(), words, added))
    assert (outcome.code, outcome.kinds) == (code, ["tokenizer_too_large"] * (words >= 96))


@pytest.mark.parametrize(
    "content",
    ["version https://git-lfs.github.com/spec/v1\n", '{"model": {"vocab"', "", '{"model": {"vocab": {"a": "0"}}}'],
)
def test_a_damaged_tokenizer(weights, saved, content):
    ((folder := saved()) / "tokenizer.json").write_text(content)
    assert weights("verify", folder).first("kind", "file") == ("bad_tokenizer", "tokenizer.json")


@pytest.fixture
def lora():
    import peft

    return peft.get_peft_model(tiny.build("llama"), peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def test_an_export_with_lora_still_in_it(weights, lora, tmp_path):
    lora.base_model.model.save_pretrained(tmp_path / "unmerged")
    lora.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert [weights("verify", tmp_path / name).kinds for name in ("unmerged", "merged")] == [["unmerged_adapter"], []]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda held: {}, "empty_adapter"),
        (lambda held: {name: torch.zeros(0) for name in held}, "empty_weight"),
        (lambda held: {f"_orig_mod.{name}": t for name, t in held.items()}, "leftover_prefix"),
        (lambda held: {name.replace(".weight", ".default.weight"): t for name, t in held.items()}, "leftover_prefix"),
        (lambda held: dict(list(held.items())[1:]), "missing_tensor"),
        (lambda held: {name: t[:2] for name, t in held.items()}, "wrong_shape"),
    ],
)
def test_an_adapter(weights, lora, tmp_path, change, kind):
    lora.save_pretrained(tmp_path)
    fresh = weights("verify", tmp_path, "--scan-finite")
    assert (fresh.code, fresh.kinds) == (0, ["untrained_adapter"])
    outcome = weights("verify", rewrite(tmp_path, change, "adapter_model.safetensors"))
    assert (outcome.code, outcome.kinds) == (1, [kind])


def test_a_config_with_any_value_gives_a_verdict(weights, saved):
    odd, rng, codes = [None, True, -1, 0, 1.5, 1 << 70, "x", [], [[]], [1, 2, 3], {}, {"a": 1}], random.Random(0), set()
    folder = saved("qwen3_next")
    config = json.loads((folder / "config.json").read_text())
    keys = [*config, "text_config", "vision_config", "quantization_config", "per_layer_config", "kv_lora_rank"]
    for _ in range(60):
        (folder / "config.json").write_text(json.dumps(config | {key: rng.choice(odd) for key in rng.sample(keys, 6)}))
        codes.add(weights("verify", folder).code)
    assert codes == {0, 1}
