"""Megatron-Core's names for a GPT model's tensors, and what Hugging Face models call them."""

import re
from collections.abc import Iterator

_TOP = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "output_layer": "lm_head",
}
# Within a layer. Of several, the first that the other side has is meant.
_MODULES = {
    "input_layernorm": ["input_layernorm"],
    "self_attention.linear_qkv.layer_norm": ["input_layernorm"],
    "self_attention.linear_proj": ["self_attn.o_proj"],
    "self_attention.linear_proj.post_layernorm": ["post_self_attn_layernorm", "post_attention_layernorm"],
    "self_attention.q_layernorm": ["self_attn.q_norm", "self_attn.q_a_layernorm", "self_attn.q_layernorm"],
    "self_attention.k_layernorm": ["self_attn.k_norm", "self_attn.k_layernorm"],
    "self_attention.kv_layernorm": ["self_attn.kv_a_layernorm"],
    "self_attention.linear_q_proj": ["self_attn.q_proj"],
    "self_attention.linear_q_down_proj": ["self_attn.q_a_proj"],
    "self_attention.linear_q_up_proj": ["self_attn.q_b_proj"],
    "self_attention.linear_q_up_proj.layer_norm": ["self_attn.q_a_layernorm"],
    "self_attention.linear_kv_down_proj": ["self_attn.kv_a_proj_with_mqa"],
    "self_attention.linear_kv_up_proj": ["self_attn.kv_b_proj"],
    "self_attention.linear_kv_up_proj.layer_norm": ["self_attn.kv_a_layernorm"],
    "self_attention.in_proj.layer_norm": ["input_layernorm"],
    "self_attention.conv1d": ["linear_attn.conv1d"],
    "self_attention.out_norm": ["linear_attn.norm"],
    "self_attention.out_proj": ["linear_attn.out_proj"],
    "pre_mlp_layernorm": ["pre_feedforward_layernorm", "post_attention_layernorm"],
    "mlp.linear_fc1.layer_norm": ["pre_feedforward_layernorm", "post_attention_layernorm"],
    "mlp.linear_fc2.post_layernorm": ["post_mlp_layernorm", "post_feedforward_layernorm"],
    "mlp.router": ["mlp.gate", "mlp.router"],
    "mlp.shared_experts.gate": ["mlp.shared_expert_gate"],
}
_PARAMETERS = {
    "mlp.router.expert_bias": ["mlp.gate.e_score_correction_bias", "mlp.e_score_correction_bias", "mlp.expert_bias"],
    "self_attention.A_log": ["linear_attn.A_log"],
    "self_attention.dt_bias": ["linear_attn.dt_bias"],
}
# Around a layer for multi-token prediction: within that layer, as DeepSeek and MiMo have them, or else as Qwen does.
_MTP = {
    "enorm": (["enorm", "token_layernorm"], "mtp.pre_fc_norm_embedding"),
    "hnorm": (["hnorm", "hidden_layernorm"], "mtp.pre_fc_norm_hidden"),
    "eh_proj": (["eh_proj"], "mtp.fc"),
    "final_layernorm": (["shared_head.norm", "final_layernorm"], "mtp.norm"),
}
_MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

LAYER = re.compile(
    r"(?P<prefix>decoder\.layers\.(?P<layer>\d{1,9})|mtp\.layers\.(?P<mtp>\d{1,9})(\.transformer_layer)?)\.(?P<rest>.+)"
)


def renamed(name: str, prefix: str) -> list[str]:
    """For a tensor that needs only another name. `prefix` is Hugging Face's name for its layer, if it is in one."""
    layer = LAYER.fullmatch(name)
    module, leaf = _split(layer["rest"] if layer else name)
    if not layer:
        return [f"{_TOP[module]}.{leaf}"] if module in _TOP else []
    if layer["mtp"] and module in _MTP:
        within, beside = _MTP[module]
        names = [f"{prefix}.{part}.{leaf}" for part in within]
        return [f"{beside}.{leaf}", *names] if prefix == "mtp.layers.0" else names
    parts = _PARAMETERS.get(layer["rest"]) or [f"{part}.{leaf}" for part in _MODULES.get(module, [])]
    return [f"{prefix}.{part}" for part in parts]


def _split(name: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.+)[._](weight|bias)", name)
    return (match[1], match[2]) if match else ("", "")


def spellings(name: str) -> Iterator[str]:
    """The name, then as other families of models spell it."""
    yield name
    yield name.replace(".shared_experts.", ".shared_expert.")
    moe = name.replace(".mlp.", ".block_sparse_moe.")
    yield moe
    yield re.sub("|".join(_MIXTRAL), lambda match: _MIXTRAL[match[0]], moe)
