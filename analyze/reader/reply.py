"""A client's saved reply from the OpenAI completions or chat API, whole or streamed."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tapreport.analyze.result.errors import WRONG_SHAPE, InputError
from tapreport.analyze.result.text_file import open_text

MOST_CHARACTERS = 256 << 20
_EXPECTED = "Give the body of a reply from /v1/completions or /v1/chat/completions, as JSON or as its `data:` lines"
_BETWEEN = re.compile(r"(\s+|data:|\[DONE\]|(:|event:|id:|retry:).*)*")  # what a stream has around its objects
_TEXTS = ("text", "content", "reasoning", "reasoning_content")


@dataclass
class ReplyChoice:
    """What it lacks is empty."""

    texts: dict[str, str] = field(default_factory=dict)  # by field: a chat's reasoning and content are apart
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    prompt: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    calls_tools: bool = False


@dataclass
class Reply:
    id: str
    choices: dict[int, ReplyChoice] = field(default_factory=dict)
    completion_tokens: int | None = None  # of all choices


def read_reply(path: Path) -> Reply:
    try:
        with path.open("rb") as raw:
            text = open_text(io.BufferedReader(raw)).read(MOST_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"--response {path}: {error.strerror or error}") from None
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"--response {path} is over {MOST_CHARACTERS >> 20} MB, which no reply is")
    try:
        return _joined(list(_objects(text)))
    except json.JSONDecodeError as error:
        raise InputError(f"--response {path}, line {error.lineno}: {error.msg}. {_EXPECTED}") from None
    except (*WRONG_SHAPE, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"--response {path}: {cause}. {_EXPECTED}") from None


def _objects(text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while (between := _BETWEEN.match(text, at)) and between.end() < len(text):
        value, at = decoder.raw_decode(text, between.end())
        yield from value if isinstance(value, list) else [value]


def _joined(chunks: list[Any]) -> Reply:
    if not chunks or not all(isinstance(chunk, dict) for chunk in chunks):
        raise ValueError("it holds no JSON object")
    if error := next((chunk["error"] for chunk in chunks if chunk.get("error")), None):
        raise ValueError(f"it is an error, {str(error)[:200]}")
    if len(ids := {chunk["id"] for chunk in chunks}) > 1:
        raise ValueError(f"it holds {len(ids)} replies")
    if not isinstance(name := ids.pop(), str) or not name:
        raise ValueError("its `id` is no text")
    reply = Reply(name)
    for chunk in chunks:
        if (tokens := (chunk.get("usage") or {}).get("completion_tokens")) is not None:
            reply.completion_tokens = int(tokens)
        for part in chunk["choices"]:
            _add(reply.choices.setdefault(int(part.get("index", 0)), ReplyChoice()), part)
        for choice in reply.choices.values() if chunk.get("prompt_token_ids") else ():
            choice.prompt = list(map(int, chunk["prompt_token_ids"]))
    if not reply.choices:
        raise ValueError("it has no choices")
    return reply


def _add(choice: ReplyChoice, part: dict[str, Any]) -> None:
    body = part.get("message") or part.get("delta") or part
    for name in _TEXTS:
        if body.get(name) is not None:
            choice.texts[name] = choice.texts.get(name, "") + body[name]
    logprobs = part.get("logprobs") or {}
    entries = logprobs.get("content") or ()
    values = logprobs.get("token_logprobs") or [entry["logprob"] for entry in entries]
    choice.logprobs += [None if value is None else float(value) for value in values]
    named = [re.fullmatch(r"token_id:(\d+)", name) for name in logprobs.get("tokens") or (e["token"] for e in entries)]
    choice.token_ids += map(int, part.get("token_ids") or [each[1] for each in named if each])
    choice.prompt = list(map(int, part.get("prompt_token_ids") or choice.prompt))
    choice.finish_reason = part.get("finish_reason") or choice.finish_reason
    choice.calls_tools |= bool(body.get("tool_calls"))
