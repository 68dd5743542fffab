"""The ids that a model's tokenizer can give, from its files alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import index
from typing import Any

from tapreport.analyze.result.errors import InputError

from .files import LFS_POINTER
from .inventory import Weights
from .text import LARGEST_JSON, read_object

_JSON_FILES = ("tokenizer.json", "vocab.json", "added_tokens.json", "tokenizer_config.json")


@dataclass
class TokenizerFiles:
    by_id: dict[int, str] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)  # and why


def read_tokens(weights: Weights) -> TokenizerFiles:
    tokens = TokenizerFiles()
    files = {name: file for name in (*_JSON_FILES, "tokenizer.model") if (file := weights.beside(name))}
    if "tokenizer.json" in files:  # a loader then reads no other vocabulary
        files = {name: file for name, file in files.items() if name not in ("vocab.json", "tokenizer.model")}
    for name, file in files.items():
        if file.head(64).startswith(LFS_POINTER):
            tokens.broken[name] = f"{name} is a Git LFS pointer: run `git lfs pull`"
        elif not file.size:
            tokens.broken[name] = f"{name} is empty"
        elif name in _JSON_FILES and file.size <= LARGEST_JSON:
            try:
                listed = _listed(name, read_object(file))
                # A multilingual speech model nests a vocabulary for each language.
                tokens.by_id |= {index(number): str(text) for number, text in listed if not isinstance(number, dict)}
            except InputError as error:
                tokens.broken[name] = str(error)
            except (AttributeError, LookupError, TypeError, ValueError):
                tokens.broken[name] = f"{name} does not list tokens as a tokenizer's file does"
    return tokens


def _listed(name: str, content: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    if name == "tokenizer_config.json":
        added = content.get("added_tokens_decoder") or {}
        yield from ((int(number), token["content"]) for number, token in added.items())
        return
    vocabulary = content["model"].get("vocab", {}) if name == "tokenizer.json" else content
    if isinstance(vocabulary, list):  # a unigram model lists each token with its score
        yield from enumerate(entry[0] for entry in vocabulary)
    else:
        yield from zip(vocabulary.values(), vocabulary, strict=True)
    if name == "tokenizer.json":
        yield from ((token["id"], token["content"]) for token in content.get("added_tokens") or [])
