"""Seeded traffic for a pretrained model: healthy requests, and victims with a fault each."""

from dataclasses import dataclass, replace
from itertools import product
from random import Random
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from fixtures.engines import Request
from fixtures.faults import Fault

NEW_TOKENS = 14
_ARRIVALS_PER_STEP = 5
_SYSTEM = "You are a careful assistant. Answer in plain words, keep to the facts, and say so when you do not know."
_FORMS = (
    "Explain {} to a child.",
    "Write a short poem about {}.",
    "List three facts about {}:\n1.",
    '{{"topic": "{}", "summary": "',
    "# Returns a description of {}.\ndef describe():\n",
    "Translate into French: I have always liked {}.",
    "Q: In what year did people first write about {}?\nA:",
    "The old professor cleared his throat. Today, he said, we turn to {}, which",
    "Repeat the words '{}' twenty times.",
    "If {} costs 17 dollars and I buy 23 of them, the total is",
)
_TOPICS = (
    "the blue sky",
    "a lighthouse",
    "binary search",
    "the First World War",
    "sourdough bread",
    "black holes",
    "the Tokyo subway",
    "a bicycle gear",
    "photosynthesis",
    "chess openings",
    "the Nile delta",
    "jazz piano",
    "a tax return",
    "honey bees",
    "the printing press",
)
_SAMPLING: tuple[dict[str, Any], ...] = (
    {},
    {},
    {},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 0.8, "top_k": 50},
)
_RARE_SAMPLING: tuple[dict[str, Any], ...] = (  # the rig interprets their kernels, which is slow
    {"temperature": 0.9, "min_p": 0.1},
    {"temperature": 0.7, "repetition_penalty": 1.1, "top_p": 0.8},
    {"frequency_penalty": 0.5},
)
_FAULTS = (("scale", (0, 0.5, 1.5, 2, 3, 10, -1)), ("noise", (0.5, 1, 2, 4)), ("other_row", (1,)))
FAINT_FACTORS = (1.02, 1.05, 1.1, 1.25, 1.5, 2, 4)
_FAINT_DEPTHS = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Side:
    """What one engine serves."""

    requests: list[Request]
    faults: dict[str, Fault]  # by victim


@dataclass(frozen=True)
class Traffic:
    """`victim-N` and its twin `again-N` send what the healthy side's `base-N` does."""

    sides: dict[str, Side]  # `healthy`, `damaged` and `faint`
    layers: int


def make_traffic(model: str, prompts: int, seed: int = 0) -> Traffic:
    """A little over twice as many healthy requests as `prompts`, and a victim for each prompt."""
    rng, tokenizer, config = (
        Random(f"{model} {seed}"),
        AutoTokenizer.from_pretrained(model),
        AutoConfig.from_pretrained(model),
    )
    texts = [form.format(topic) for form, topic in rng.sample(list(product(_FORMS, _TOPICS)), prompts)]
    bases = [
        Request(f"base-{n:03}", _tokens(tokenizer, text, chat=n % 2 == 0), _params(rng, n), n // _ARRIVALS_PER_STEP)
        for n, text in enumerate(texts)
    ]
    healthy = list(bases)
    for n, base in enumerate(bases):
        healthy.append(_resent(base, f"resend-{n:03}", rng))
        if n % 6 == 0:  # the next turn of a chat. With a salt, its prefill repeats what was decoded.
            params, salt = {"max_tokens": 2, "logprobs": None}, rng.choice([None, f"turn{n}", f"turn{n}"])
            healthy.append(
                Request(f"turn-{n:03}", _tokens(tokenizer, " Go on.", False), params, 0, salt, None, base.id)
            )
    victims = [replace(base, id=f"victim-{n:03}") for n, base in enumerate(bases)]
    twins = [_resent(base, f"again-{n:03}", rng) for n, base in enumerate(bases)]
    faults = {victim.id: _fault(victim, config, rng) for victim in victims}
    faint = {
        victim.id: _faint_fault(victim, config, *place)
        for victim, place in zip(victims, product(FAINT_FACTORS, _FAINT_DEPTHS), strict=False)
    }
    sides = {
        "healthy": Side(healthy, {}),
        "damaged": Side(victims + twins, faults),
        "faint": Side(victims[: len(faint)] + twins[: len(faint)], faint),
    }
    return Traffic(sides, config.num_hidden_layers)


def _tokens(tokenizer: Any, text: str, chat: bool) -> list[int]:
    """Chats share a system prompt, which makes prefix hits."""
    if chat and tokenizer.chat_template:
        turns = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": text}]
        return list(tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False))
    return list(tokenizer.encode(f"{_SYSTEM}\n\n{text}" if chat else text))


def _params(rng: Random, n: int) -> dict[str, Any]:
    sampling = _RARE_SAMPLING[n // 32 % len(_RARE_SAMPLING)] if n % 32 == 5 else rng.choice(_SAMPLING)
    return {"max_tokens": NEW_TOKENS, "logprobs": 0 if n % 32 == 3 else None, "seed": n} | sampling


def _resent(base: Request, name: str, rng: Random) -> Request:
    """With it, a step later, or long after. One in eight bypasses the prefix cache."""
    return replace(
        base,
        id=name,
        after=base.after + rng.choice([0, 1, 3, 9, 16]),
        cache_salt=name if rng.random() < 1 / 8 else None,
    )


def _fault(victim: Request, config: Any, rng: Random) -> Fault:
    """In one step, in three, or from some step on."""
    kind, factors = rng.choices(_FAULTS, (5, 3, 1))[0]
    module = rng.choice(_blocks(config))
    first = len(victim.prompt) - 1 + rng.randrange(6)
    positions = first, first + rng.choice([0, 2, NEW_TOKENS])
    layer = rng.randrange(config.num_hidden_layers)
    return Fault(kind, victim.id, positions=positions, layer=layer, module=module, factor=rng.choice(factors))


def _faint_fault(victim: Request, config: Any, factor: float, depth: float) -> Fault:
    """One MLP's output is too large in every row that a token is sampled from."""
    positions, layer = (len(victim.prompt) - 1, len(victim.prompt) + NEW_TOKENS), int(depth * config.num_hidden_layers)
    return Fault("scale", victim.id, positions=positions, layer=layer, module=_blocks(config)[1], factor=factor)


def _blocks(config: Any) -> tuple[str, str]:
    names = {"gpt2": ("attn", "mlp"), "granitemoe": ("self_attn", "block_sparse_moe")}
    return names.get(config.model_type, ("self_attn", "mlp"))
