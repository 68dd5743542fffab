"""A model's config.json, or Mistral's params.json, whatever it calls each setting."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeGuard

# Where a multimodal model keeps the settings of its language model.
_TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_SYNONYMS = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "hidden_size": ("n_embd", "d_model", "dim"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("n_kv_heads", "num_kv_heads"),
    "num_experts": ("n_routed_experts", "num_local_experts", "moe_num_experts"),
}

_UNTIED_FAMILIES = re.compile(
    r"llama|mistral|ministral|mixtral|qwen|phi|deepseek|glm|olmo|gpt_neox$|gptj|gpt_oss|granite(moe|$)|nemotron|stablelm"
    r"|exaone4|minimax|jamba|bamba|kimi|seed_oss|apertus|arcee"
)


@dataclass(frozen=True)
class ModelConfig:
    values: dict[str, Any] = field(default_factory=dict)
    file: str = "config.json"

    @cached_property
    def text(self) -> dict[str, Any]:
        """The language model's settings."""
        settings = self.values
        for key in _TEXT_CONFIGS:
            if isinstance(settings.get(key), dict):
                settings = settings[key]
        return settings

    def setting(self, key: str) -> Any:
        return self.text.get(key, self.values.get(key))

    def spelling(self, key: str) -> str:
        """The name that this config has for a size."""
        return next(iter(self.sizes(key)), key)

    def sizes(self, key: str) -> dict[str, int]:
        """Under each of its names. A config keeps any setting that it was given, whether the model reads it or not."""
        return {name: size for name in (key, *_SYNONYMS.get(key, ())) if is_size(size := self.text.get(name))}

    def size(self, key: str) -> int | None:
        value = self.text.get(self.spelling(key))
        return value if is_size(value) else None

    @property
    def head_dim(self) -> int | None:
        hidden, heads = self.size("hidden_size"), self.size("num_attention_heads")
        return self.size("head_dim") or (hidden // heads if hidden and heads else None)

    @property
    def model_type(self) -> str:
        return str(self.text.get("model_type") or self.values.get("model_type") or "")

    @property
    def architecture(self) -> str:
        listed = self.values.get("architectures")
        return str(listed[0]) if isinstance(listed, list) and listed else ""

    @property
    def has_own_code(self) -> bool:
        return "auto_map" in self.values

    @property
    def ties_head(self) -> bool | None:
        """What it says, or else what its family does, if that is not to tie it."""
        tied = self.values.get("tie_word_embeddings", self.setting("tie_word_embeddings"))
        if tied is False and self.text.get("tie_word_embeddings") is True:  # loaders differ on which counts
            return None
        if isinstance(tied, bool):
            return tied
        return False if self.text is self.values and _UNTIED_FAMILIES.match(self.model_type) else None


def is_size(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 < value < 1 << 62
