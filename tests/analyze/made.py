"""Taps whose tokens, logprobs and times a test chooses, and a tokenizer that spells them."""

from dataclasses import dataclass, field

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tapreport.tap.format.fingerprints import Fingerprints
from tapreport.tap.format.records import NewRequest, Samples, Step
from tests.toy import header

NOON = 1_773_489_600.0  # 2026-03-14 12:00 UTC


def write_tokenizer(folder):
    """A token for each byte, and one special token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|tool|>"])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


@dataclass
class Served:
    req: str
    prompt: list
    output: list
    start: int = 1
    logprobs: list | None = None
    cached: int = 0
    sampling: dict = field(default_factory=dict)
    misfed_at: int | None = None  # a step

    def fed(self, step):
        """Its computed tokens, and those of that step."""
        if step == self.start:
            return self.cached, self.prompt[self.cached :]
        nth = step - self.start - 1
        return len(self.prompt) + nth, [self.output[nth] + (step == self.misfed_at)]


def write_run(folder, served, started=NOON, name="tap-rank0.jsonl", segment_steps=10**9, **head):
    """Step n is n seconds after the start. The rows have no fingerprints."""
    folder.mkdir(exist_ok=True)
    last = max(each.start + len(each.output) for each in served) - 1
    for segment, first in enumerate(range(1, last + 1, segment_steps)):
        own = header(started=started, segment=segment, first_step=first, **head)
        steps = (_step(served, n, started + n, own) for n in range(first, min(first + segment_steps, last + 1)))
        path = folder / (name.replace(".jsonl", f".{segment:05}.jsonl") if segment else name)
        path.write_bytes(own.encode() + b"".join(step.encode() for step in steps))
    return folder


def _step(served, number, time, head):
    live = [each for each in served if each.start <= number < each.start + len(each.output)]
    computed, fed = zip(*(each.fed(number) for each in live), strict=True)
    computed, counts, shape = np.array(computed), np.array(list(map(len, fed))), (0, len(head.checkpoints))
    sampled = np.array([each.output[number - each.start] for each in live])
    logprobs = np.array([each.logprobs[number - each.start] if each.logprobs else -0.5 for each in live])
    ones = np.ones(len(live))
    return Step(
        step=number,
        time=time,
        weight_version=0,
        finished=[each.req for each in served if each.start + len(each.output) == number],
        admitted=[
            NewRequest(each.req, each.prompt, len(each.prompt), each.cached, sampling=each.sampling)
            for each in live
            if each.start == number
        ],
        reqs=[each.req for each in live],
        counts=counts,
        prefill=np.array([each.start == number for each in live]),
        host_computed=computed,
        device_computed=computed,
        seq_lens=computed + counts,
        tokens=np.concatenate(fed),
        positions=np.concatenate([start + np.arange(n) for start, n in zip(computed, counts, strict=True)]),
        slots=np.zeros((0, counts.sum()), np.int64),
        rows=np.zeros(0, np.int64),
        keys=np.zeros(0, np.uint64),
        fingerprints=Fingerprints(np.zeros(shape, np.uint64), np.zeros(shape, np.uint16), ""),
        samples=Samples(counts.cumsum() - 1, sampled, sampled, sampled + 1, ones, 0 * ones, ones < 0, logprobs),
    )
