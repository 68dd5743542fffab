"""Turns token ids into text when a tokenizer is on this machine. It never downloads, and never imports torch."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.timelines import Decode
from tapreport.tap.format.records import Header


def find_decoder(header: Header | None, given: str | None, skip_special: bool = False) -> Decode | None:
    """A tokenizer that the user names must load. The run's own is used if it happens to be here."""
    if given is not None:
        try:
            return _load(given, None, skip_special)
        except Exception as error:  # the library raises bare Exceptions
            raise InputError(f"--tokenizer {given}: {error}") from None
    if header is None:
        return None
    try:
        return _load(header.tokenizer or header.model, header.engine.get("revision"), skip_special)
    except Exception:
        return None


def _load(name: str, revision: str | None, skip_special: bool) -> Decode:
    path = _locate(name, revision)
    tokenizer = _read(path.absolute(), path.stat().st_mtime_ns)
    size = tokenizer.get_vocab_size()
    return lambda ids: str(tokenizer.decode([i for i in ids if 0 <= i < size], skip_special_tokens=skip_special))


@lru_cache(1)
def _read(path: Path, version: int) -> Any:
    """A search asks several times for each run, and most runs of a tap have the same."""
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(path))


def _locate(name: str, revision: str | None) -> Path:
    for path in (Path(name) / "tokenizer.json", Path(name)):
        if path.is_file():
            return path
    if not Path(name).is_absolute() and not Path(name).exists() and _may_be_cached(name):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(name, "tokenizer.json", revision=revision), str):
            return Path(cached)
    raise FileNotFoundError("there is no tokenizer.json at that path or in the Hugging Face cache")


def _may_be_cached(name: str) -> bool:
    """Importing the library's lookup takes longer than a short report."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")])).is_dir()
