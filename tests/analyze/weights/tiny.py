"""Tiny models as transformers saves them, and ways to damage a saved folder."""

import json

import torch
from safetensors.torch import load_file, save_file

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_DELTANET = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "v_head_dim": 6}
_TIED = {"tie_word_embeddings": True}
FAMILIES = {
    "llama": {},
    "qwen2": _TIED,
    "phi": {},
    "phi3": {},
    "gemma3_text": _TIED,
    "gpt2": _TIED,
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "ernie4_5_moe": _EXPERTS | {"moe_num_experts": 4, "moe_k": 2},
    "deepseek_v3": _EXPERTS | _LATENT | {"n_routed_experts": 4, "first_k_dense_replace": 1, "qk_rope_head_dim": 8},
    "qwen3_next": _EXPERTS | _DELTANET | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": _DELTANET,
}


def build(family):
    """Any of FAMILIES, or `vlm`, or `t5`."""
    import transformers

    torch.manual_seed(0)
    if family == "vlm":
        vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        config = transformers.Qwen3_5Config(text_config=SIZES | _DELTANET, vision_config=vision)
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    elif family == "t5":
        config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=64, num_layers=3, num_decoder_layers=2)
        model = transformers.T5ForConditionalGeneration(config)
    else:
        config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
        model = transformers.AutoModelForCausalLM.from_config(config)
    return model.bfloat16()


def tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def rewrite(folder, change, file="model.safetensors"):
    """`change` edits the tensors in place, or returns others."""
    held = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    changed = change(held)
    save_file(
        {k: t.contiguous().clone() for k, t in (changed if isinstance(changed, dict) else held).items()}, folder / file
    )
    return folder


def drop(folder, *parts):
    """Removes each tensor that has one of these in its name."""
    return rewrite(folder, lambda held: {k: t for k, t in held.items() if not any(part in k for part in parts)})


def configure(folder, file="config.json", **settings):
    """A setting of `...` is removed."""
    config = json.loads((folder / file).read_text()) | settings
    (folder / file).write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return folder


def add_tokenizer(folder, words, added=()):
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(words)}, "w0"))
    tokenizer.add_special_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def found(outcome):
    """The kind and tensor of each fault."""
    assert outcome.code == (1 if outcome.faults else 0)
    return [(finding["kind"], finding["tensor"]) for finding in outcome.faults]
