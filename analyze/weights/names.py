"""What a tensor's name says of it, in any architecture."""

import re

from .tensor import Tensor

# What torch.compile, FSDP and activation checkpointing put in names.
INSERTED = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|word_embeddings|tok_embeddings|wte|embed_in|embeddings|shared)\.weight")
_HEAD = re.compile(r"(.*\.)?(lm_head|output_layer|embed_out|shared_head\.head)\.(weight|bias)|output\.weight")
_OTHER_MODALITY = re.compile(r"vis(ion|ual)|image|video|audio|speech|(^|[._])vit([._]|$)|projector|(^|\.)v?q?vae\.")
_COMPUTED = re.compile(
    r"(^|\.)((\w+_)?inv_freq|(cos|sin)_cached|masked_bias|position_ids|token_type_ids|causal_mask|freqs_cis|rope\.freqs)$"
    r"|\.EncDecAttention\.relative_attention_bias\.weight$"
)
_MASK = re.compile(r"(attn|attention)\.bias$")
MEGATRON = re.compile(
    r"(?P<prefix>((module|model|state_dict|language_model)\.)*)"
    r"(embedding\.word_embeddings\.weight|decoder\.layers\.(\d+\.)?(self_attention\.linear_|mlp\.(linear_fc|experts\.experts)))"
)


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.fullmatch(name))


def is_head(name: str) -> bool:
    return bool(_HEAD.fullmatch(name))


def is_other_modality(name: str) -> bool:
    """Whether it belongs to a vision or audio tower."""
    return bool(_OTHER_MODALITY.search(name))


def is_discarded(name: str, tensor: Tensor) -> bool:
    """Whether it is a buffer that older saves hold, and that loaders compute for themselves or do without."""
    return bool(_COMPUTED.search(name) or (len(tensor.words) == 4 and _MASK.search(name)))


def unnumbered(name: str) -> str:
    """What the same tensor of every layer and expert has in common."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
