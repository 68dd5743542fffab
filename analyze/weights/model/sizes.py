"""The lengths that a config allows each kind of axis."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tapreport.analyze.weights.config import ModelConfig, is_size

from .experts import expert_counts

_WIDTH = re.compile(r"intermediate|ffn|_ff$|ff_dim|n_inner|hidden_dim|mlp_dim")


@dataclass(frozen=True)
class AxisSize:
    allowed: frozenset[int]  # none if the config does not tell
    keys: tuple[str, ...] = ()


def axis_sizes(config: ModelConfig) -> dict[str, AxisSize]:
    """A size fits if any setting of its kind gives it, as some layers have settings of their own."""
    numbers, overrides = dict(_numbers(config.text)), config.text.get("per_layer_config")
    for layer in overrides.values() if isinstance(overrides, dict) else ():
        for key, found in _numbers(layer) if isinstance(layer, dict) else ():
            numbers[key] = frozenset(sorted(numbers.get(key, found) | found)[:64])

    def of(pattern: str, without: str = "$^") -> AxisSize:
        keys = tuple(key for key in numbers if re.search(pattern, key) and not re.search(without, key))
        return AxisSize(frozenset().union(*(numbers[key] for key in keys)), keys)

    def stated(key: str) -> AxisSize:
        return AxisSize(frozenset(filter(None, [config.size(key)])), (config.spelling(key),))

    def product(a: AxisSize, b: AxisSize) -> AxisSize:
        return AxisSize(frozenset(x * y for x in a.allowed for y in b.allowed), a.keys + b.keys)

    def plus(a: AxisSize, b: AxisSize) -> AxisSize:
        return AxisSize(frozenset(x + y for x in a.allowed for y in b.allowed), a.keys + b.keys)

    def times(size: AxisSize, *factors: int) -> AxisSize:
        return product(size, AxisSize(frozenset(factors)))

    hidden, others = stated("hidden_size"), "linear|index|mamba|ssm|vision"
    # Experts and bottlenecks may work at a width of their own.
    narrow = of("hidden_size$|latent", "ffn|moe_hidden|vision")
    inner = AxisSize(hidden.allowed and hidden.allowed | narrow.allowed, hidden.keys)
    heads, kv_heads = of(r"attention_heads|^n(um)?_heads?(_per_layer)?$", others), of(r"(key_value|kv)_heads", others)
    head_dim = of(r"head_(dim|size)|kv_channels", others)
    if not config.size("head_dim") and config.head_dim:
        # A nested config leaves out its class's defaults.
        defaults = set() if config.text is config.values else {128, 256}
        head_dim = AxisSize(head_dim.allowed | {config.head_dim} | defaults, (*head_dim.keys, *hidden.keys))
    mlp = of(_WIDTH.pattern, "moe|expert|multipl")
    expert = of(r"(moe|expert).*(intermediate|ffn|hidden)", "shared")
    expert = AxisSize(expert.allowed | mlp.allowed, expert.keys or mlp.keys)
    sizes = {"hidden": hidden, "inner": inner, "expert": expert, "two_expert": times(expert, 2)}
    if hidden.allowed and (routes := expert_counts(config)):  # a router may be stored either way round
        sizes["router"] = AxisSize(routes | hidden.allowed, (config.spelling("num_experts"), *hidden.keys))
    if not any(re.search("multiple_of|auto_adjust|block_configs", key) for key in config.text):
        sizes |= {"mlp": times(mlp, 1, 1 + bool(config.text.get("use_double_wide_mlp"))), "two_mlp": times(mlp, 2)}
        if mlp.allowed and hidden.allowed:  # either way round, and by default four times as wide
            sizes["gpt"] = AxisSize(mlp.allowed | times(hidden, 1, 4).allowed, mlp.keys + hidden.keys)
    if config.size("kv_lora_rank"):
        nope, rope, latent = stated("qk_nope_head_dim"), stated("qk_rope_head_dim"), stated("kv_lora_rank")
        sizes |= {
            "q_latent": stated("q_lora_rank"),
            "kv_latent": latent,
            "kv_latent_rope": plus(latent, rope),
            "latent_kv": product(heads, plus(nope, stated("v_head_dim"))),
        }
    elif "block_configs" not in config.text:
        values, keys = product(heads, head_dim), product(kv_heads, head_dim)
        qkv = frozenset(q + 2 * k for q in values.allowed for k in keys.allowed)
        if "linear_attention" in str(config.text.get("layer_types")):  # it has as many keys as queries
            qkv |= times(values, 3).allowed
        # An output gate doubles the queries.
        sizes |= {
            "queries": times(values, 1, 2),
            "keys": keys,
            "values": values,
            "qkv": AxisSize(qkv, values.keys + keys.keys),
        }
    return sizes


def _numbers(settings: dict[str, Any]) -> Iterator[tuple[str, frozenset[int]]]:
    for key, value in settings.items():
        if found := frozenset(n for n in (value if isinstance(value, list) else [value]) if is_size(n)):
            yield key, frozenset(sorted(found)[:64])
