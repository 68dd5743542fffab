"""The names under which transformers has saved, or holds in memory, one and the same tensor."""

import re

_LANGUAGE_MODEL = re.compile(
    r"^(model\.language_model\.(model\.)?|language_model\.(model\.)+)|^language_model\.(?=lm_head)"
)
_RESPELLINGS = [
    (re.compile(old), new)
    for old, new in {
        r"^model\.(?=vis|audio|multi_modal)": "",
        r"(?<=vision_tower\.)vision_model\.": "",
        r"\.(block_sparse_moe|feed_forward)\.": ".mlp.",
        r"\.input_linear\.weight$": ".experts.gate_up_proj",
        r"\.output_linear\.weight$": ".experts.down_proj",
        r"\.mlp\.router(\.layer|\.gate)?\.": ".mlp.gate.",
        r"\.(gate\.|experts\.)?(moe_statics\.)?(e_score_correction|expert)_bias$": ".e_score_correction_bias",
        r"\.(shared_experts|shared_mlp)\.": ".shared_expert.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
        r"LayerNorm\.gamma$": "LayerNorm.weight",
        r"LayerNorm\.beta$": "LayerNorm.bias",
        r"\.parametrizations\.weight\.original0$": ".weight_g",
        r"\.parametrizations\.weight\.original1$": ".weight_v",
        r"^embed_out\.": "lm_head.",
        r"^backbone\.": "model.",
    }.items()
]


def text_model_name(name: str) -> str:
    """The name that a multimodal model's tensor has in its language model alone."""
    return _LANGUAGE_MODEL.sub(lambda match: "model." if match[1] else "", name)


def common_name(name: str) -> str:
    """One spelling for all of them."""
    name = text_model_name(name)
    for old, new in _RESPELLINGS:
        name = old.sub(new, name)
    return name
