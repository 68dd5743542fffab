"""Runs the reference model for `tapreport reference`: the one place where `analyze` calls `hooks`."""

import errno
import importlib.util
import os
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from rich.console import Console
from rich.progress import Progress

from tapreport.analyze.diff.judge import Diff
from tapreport.analyze.diff.recording import Source, recording_with_request
from tapreport.analyze.reader.tokenizer import find_decoder
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.timelines import Decode
from tapreport.tap.format.records import Header
from tapreport.tap.settings import Level

from .judge import Prompt, judge, prompts_of
from .sequences import Sequence, Sequences


@dataclass(frozen=True)
class Options:
    model: str | None = None
    device: str = "cpu"
    trust_remote_code: bool = False
    tokenizer: str | None = None


def check_against_reference(source: Source, options: Options) -> tuple[Diff, list[Prompt]] | None:
    """None if the run has no row to replay."""
    if importlib.util.find_spec("transformers") is None:
        raise InputError("the reference is a transformers model: pip install 'transformers>=5' numba")
    fed = Sequences()
    engine = recording_with_request(source, "the engine", fed.on_step)
    decode = find_decoder(engine.header, options.tokenizer)
    if not (sequences := fed.plan(engine)):
        return None
    with tempfile.TemporaryDirectory(prefix="tapreport-") as scratch:
        replay = partial(_replay, engine.header, options, Path(scratch))
        result = judge(engine, sequences, replay, decode or _decoder(engine.header, options), bool(options.model))
    return result, prompts_of(result)


def _replay(header: Header, options: Options, scratch: Path, sequences: list[Sequence], dtype: str) -> Path:
    from tapreport.hooks.reference.replay import Recipe, Unusable, load, replay
    from tapreport.hooks.reference.spans import Choice

    overrides = header.engine.get("hf_overrides")
    recipe = Recipe(
        options.model or header.model,
        options.device,
        options.trust_remote_code,
        None if options.model else header.engine.get("revision"),
        {name: value for name, value in overrides.items() if name != "architectures"}
        if isinstance(overrides, dict)
        else {},
    )
    chosen = [(each.tokens, Choice(each.rows, each.with_logits, each.dumped)) for each in sequences]
    tokens, console = sum(len(each.tokens) for each in sequences), Console(stderr=True)
    if not console.is_terminal:
        print(f"tapreport: running {count(tokens, 'token')} through transformers in {dtype}", file=sys.stderr)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(f"loading in {dtype}", total=None)
        try:
            model = load(recipe, dtype)
            progress.update(task, description=f"{count(tokens, 'token')} in {dtype}", total=tokens)
            replay(model, chosen, scratch / dtype, cast(Level, header.level), partial(progress.advance, task))
        except Unusable as error:
            raise InputError(str(error)) from None
    if not any((scratch / dtype).glob("*.jsonl")):  # the recorder does not raise when the disk is full
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return scratch / dtype


def _decoder(header: Header, options: Options) -> Decode | None:
    """For a tokenizer that is not on this machine yet, or has no tokenizer.json."""
    from transformers import AutoTokenizer

    name = options.model or header.tokenizer or header.model
    if Path(name).is_dir() and not any(Path(name).glob("tokenizer*")):  # transformers would make up an empty one
        return None
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=options.trust_remote_code)
    except Exception:  # the prompt is then shown as ids
        return None
    return lambda ids: str(tokenizer.decode([i for i in ids if 0 <= i < len(tokenizer)], skip_special_tokens=False))
