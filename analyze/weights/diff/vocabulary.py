"""Tied embeddings and padded vocabularies, which differ in the files and not in the model."""

from collections.abc import Iterator

from tapreport.analyze.weights.config import is_size
from tapreport.analyze.weights.names import is_embedding, is_head
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.tokens import read_tokens

from .sides import WeightsSide


def tied_stand_in(name: str, tensor: Tensor, other: WeightsSide) -> str | None:
    """The tensor that serves as `name` on a side that lacks it, if that side may tie its head to its embedding."""
    if is_untied(name, other):
        return None
    wanted = is_embedding if is_head(name) else is_head
    if not (is_head(name) or is_embedding(name)) or len(tensor.words) != 2:
        return None
    fitting = [key for key, its in other.tensors.items() if wanted(key) and its.words[1:] == tensor.words[1:]]
    return min(fitting, key=lambda key: other.tensors[key].words != tensor.words, default=None)


def ties_head(side: WeightsSide) -> bool | None:
    """What this side's own settings say, if anything."""
    if isinstance(untied := side.weights.megatron_args.get("untie_embeddings_and_output_weights"), bool):
        return not untied
    return side.weights.config.ties_head


def is_untied(name: str, side: WeightsSide) -> bool:
    return ties_head(side) is False and (is_head(name) or is_embedding(name))


def real_rows(name: str, a: Tensor, b: Tensor, sides: tuple[WeightsSide, WeightsSide]) -> int | None:
    """How many rows are tokens, where the rest of one or both is padding."""
    if not (is_embedding(name) or is_head(name)) or not (a.words and b.words):
        return None
    if a.words[1:] != b.words[1:]:
        return None
    rows = _common_rows(a, b, sides)
    fewer, more = sorted((a.words[0], b.words[0]))
    if rows and fewer < more and any(fewer <= token < more for side in sides for token in _tokens(side)):
        return None
    return rows


def _tokens(side: WeightsSide) -> Iterator[int]:
    yield from read_tokens(side.weights).by_id
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        stated = side.weights.config.setting(key)
        yield from filter(is_size, stated if isinstance(stated, list) else [stated])


def _common_rows(a: Tensor, b: Tensor, sides: tuple[WeightsSide, WeightsSide]) -> int | None:
    (fewer, short), (more, long) = sorted(zip((a.words[0], b.words[0]), sides, strict=True), key=lambda pair: pair[0])
    stated = [size for side in sides if (size := _vocabulary(side))]
    if any(side.is_megatron for side in sides) and stated:
        if max(stated) <= fewer:
            return max(stated) if max(stated) < more else None
        if long.is_megatron or not _vocabulary(short):
            return None
    if fewer == more or not fewer or (_vocabulary(short) or 0) > fewer:
        return None
    # A config that counts the extra rows may mean new tokens, unless they only round the size up.
    counted = (_vocabulary(long) or 0) > fewer
    return fewer if long.is_megatron or (more % 64 == 0 if counted else bool(stated) or more % 8 == 0) else None


def _vocabulary(side: WeightsSide) -> int | None:
    size = side.weights.megatron_args.get("vocab_size") or side.weights.config.setting("vocab_size")
    return size if type(size) is int and size > 0 else None
