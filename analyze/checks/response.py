"""`--response`: what a client was sent, against what the worker sampled and returned."""

import json
import re
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tapreport.analyze.reader.reply import Reply, ReplyChoice
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, shared_length
from tapreport.analyze.result.store import ResultStore
from tapreport.analyze.result.timelines import Decode, Timeline, Token
from tapreport.tap.noise.limits import LOGPROB_ERROR

UNSEEN = Coverage("text", False, reason="tokenising and detokenising went unseen: --response FILE checks a reply")
_TOKENISING = "a reply does not hold what the client sent, so a prompt that was tokenised wrongly or twice goes unseen"
_LOWEST_LOGPROB = -9999.0  # the API's stand-in for anything lower
_SHOWN = 40  # characters
_ADVICE = "the worker was right, so look at the API server, a proxy or the client"


@dataclass(frozen=True)
class Decoders:
    with_special: Decode
    without_special: Decode


class ResponseCheck:
    def __init__(self, reply: Reply, store: ResultStore, decoders: Decoders | None) -> None:
        self._reply, self._store, self._decoders = reply, store, decoders
        self._counts = Counter[str]()
        self._spots: dict[str, None] = {}

    def run(self) -> list[Coverage]:
        """Adds its findings to the store."""
        reqs = sorted(self._store.requests.ids(self._reply.id), key=self._choice_order)
        for index, choice in sorted(self._reply.choices.items()):
            nth = 0 if len(reqs) == len(self._reply.choices) == 1 else index
            timeline = self._store.requests.timeline(reqs[nth]) if 0 <= nth < len(reqs) else None
            if timeline and (tokens := _whole_output(timeline)):
                self._check(choice, timeline, tokens)
            else:
                self._spots[f"choice {index}: the steps that were read do not hold all of its request"] = None
        detail = ", ".join(count(number, noun) for noun, number in self._counts.items() if number)
        checked = Coverage.of(
            "response", self._counts.total(), f"the reply's {detail}", "nothing in it could be compared"
        )
        spots = (Coverage("reply", False, reason=why) for why in self._spots)
        return [checked, *spots, Coverage("text", False, reason=_TOKENISING)]

    def _choice_order(self, req: str) -> list[int]:
        """A worker sees `<nth sample>_<id>-<nth prompt>-<suffix>`, or less."""
        before, _, after = req.partition(self._reply.id)
        numbers = re.match(r"-(\d+)-", after), re.fullmatch(r"(\d+)_", before)
        return [int(number[1]) if number else 0 for number in numbers]

    def _check(self, choice: ReplyChoice, timeline: Timeline, tokens: list[Token]) -> None:
        prompt, sampled = timeline.prompt or [], [token.token for token in tokens]
        echoes = choice.logprobs[:1] == [None] and len(choice.logprobs) >= len(prompt)
        ids, logprobs = choice.token_ids, choice.logprobs[len(prompt) * echoes :]
        if len(ids) > len(sampled) and ids[: len(prompt)] == prompt:
            ids = ids[len(prompt) :]
        if choice.prompt:
            self._counts["prompt token"] += len(choice.prompt)
            if choice.prompt != prompt:
                at = shared_length(choice.prompt, prompt)
                message = f"The reply's prompt and the one that {timeline.req} was run with differ from position {at}."
                self._fault(
                    "token_mismatch", "the reply is to another prompt", message, timeline.req, tokens[0], pos=at
                )
        self._counts["token"] += len(ids)
        if ids != sampled[: len(ids)]:
            at = next(at for at, token in enumerate(ids) if sampled[at : at + 1] != [token])
            worker = f"sampled {sampled[at]}" if at < len(sampled) else "sampled no more"
            message = f"Token {at + 1} of the reply is {ids[at]}, where {timeline.req} {worker}."
            self._fault(
                "token_mismatch", "the client got other tokens", message, timeline.req, tokens[min(at, len(tokens) - 1)]
            )
            return
        self._check_logprobs(logprobs, timeline.req, tokens)
        length = len(ids) or len(logprobs) or (len(self._reply.choices) == 1 and self._reply.completion_tokens) or None
        self._check_text(choice, timeline, tokens[:length], is_whole=bool(length) and choice.finish_reason == "length")

    def _check_logprobs(self, logprobs: list[float | None], req: str, tokens: list[Token]) -> None:
        for nth, (given, token) in enumerate(zip(logprobs, tokens, strict=False), 1):
            if token.returned is None:
                self._spots["its logprobs: the tap does not have what the worker returned"] = None
                continue
            self._counts["logprob"] += 1
            if given is None or not abs(given - max(token.returned, _LOWEST_LOGPROB)) <= LOGPROB_ERROR:
                message = f"Token {nth} of the reply has the logprob {given}, and {req} got {token.returned:.4f}."
                self._fault("logprob_mismatch", "the client got other logprobs", message, req, token)
                return

    def _check_text(self, choice: ReplyChoice, timeline: Timeline, tokens: list[Token], is_whole: bool) -> None:
        """A stop string cuts the text short, and a parser splits a chat's into parts and drops its markers."""
        if choice.calls_tools:
            self._spots["its tool calls, which a parser has rewritten"] = None
        if not choice.texts:
            return
        if self._decoders is None:
            self._spots["its text: the tokenizer is not on this machine, so name it with --tokenizer"] = None
            return
        sampled, prompt = [token.token for token in tokens], timeline.prompt or []
        versions = [
            _texts(decode, prompt, sampled) for decode in (self._decoders.without_special, self._decoders.with_special)
        ]
        outputs = [text for own in versions for text in own]
        is_parsed = choice.calls_tools or any(name.startswith("reasoning") for name in choice.texts)
        for text in choice.texts.values():
            self._counts["character"] += len(text)
            text = text.rstrip("\ufffd")  # a character whose bytes are not all there yet
            if is_parsed:
                fits = any(text.strip() in output for output in outputs)
            else:
                fits = any(text == output or (not is_whole and output.startswith(text)) for output in outputs)
            if not fits:
                self._text_fault(text, outputs, timeline.req, tokens)
                return

    def _text_fault(self, text: str, outputs: list[str], req: str, tokens: list[Token]) -> None:
        assert self._decoders
        at, output = max((shared_length(text, output), output) for output in outputs)
        got, right = (json.dumps(each[at : at + _SHOWN], ensure_ascii=False) for each in (text, output))
        ids, decode = [token.token for token in tokens], self._decoders.without_special
        nth = bisect_left(range(len(ids) - 1), True, key=lambda nth: len(decode(ids[: nth + 1])) > at)
        message = f"From character {at + 1} on, the reply has {got}, where the tokens of {req} spell {right}."
        self._fault("text_mismatch", "the client's text is not what the tokens spell", message, req, tokens[nth])

    def _fault(self, kind: str, title: str, message: str, req: str, token: Token, **fields: Any) -> None:
        where: dict[str, Any] = {"step": token.step, "req": req, "pos": token.pos} | fields
        self._store.add_finding(Finding(kind, "fault", title, message, next=_ADVICE, **where))


def _whole_output(timeline: Timeline) -> list[Token]:
    """Its tokens by position, as far as none is missing. A preempted request may have sampled one twice."""
    if timeline.prompt is None:
        return []
    by_pos = {token.pos: token for token in timeline.tokens}
    positions = range(len(timeline.prompt) - 1, len(timeline.prompt) - 1 + len(by_pos))
    return [by_pos[pos] for pos in positions] if all(pos in by_pos for pos in positions) else []


def _texts(decode: Decode, prompt: list[int], sampled: list[int]) -> list[str]:
    """The output alone, as it reads after the prompt, and with the prompt echoed."""
    before, whole = decode(prompt), decode(prompt + sampled)
    return [text.rstrip("\ufffd") for text in (decode(sampled), whole[len(before) :], whole)]
