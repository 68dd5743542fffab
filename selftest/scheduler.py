"""The small decoder's requests, and its steps. Requests end by length, so all steps are known beforehand."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from tapreport.tap.format.records import NewRequest
from tapreport.tap.messages.block_tables import Blocks

from .decoder import BLOCK_SIZE, NUM_BLOCKS, VOCAB_SIZE
from .recording import Schedule

PROMPT_LEN = 20
GRAPH_SIZES = (4, 8, 16)
TOP_K = 8
SPARE_BLOCK = NUM_BLOCKS - 1  # no request is given it


@dataclass(frozen=True)
class DecoderRequest:
    name: str
    prompt: int  # a seed: requests with the same one are twins
    arrives: int  # a step
    max_tokens: int
    temperature: float = 0.0  # above 0, it samples among the best TOP_K

    @property
    def tokens(self) -> list[int]:
        return [int(token) for token in np.random.default_rng(self.prompt).integers(VOCAB_SIZE, size=PROMPT_LEN)]


# Three twins can outvote one. The batch grows and shrinks through every graph size, and late requests reuse blocks.
TRAFFIC = (
    *(DecoderRequest(f"twin-{letter}", 0, 0, 20) for letter in "abc"),
    DecoderRequest("short-a", 1, 0, 3),
    DecoderRequest("short-b", 2, 0, 4, temperature=1.0),
    *(DecoderRequest(f"greedy-{letter}", 10 + n, 5, 8 + n) for n, letter in enumerate("abcde")),
    *(DecoderRequest(f"sampled-{letter}", 20 + n, 7, 8 + n, temperature=0.7) for n, letter in enumerate("abcde")),
    DecoderRequest("late-twin", 0, 16, 10),
)


@dataclass
class RunningRequest:
    request: DecoderRequest
    req: str
    state_block: int
    kv_blocks: list[int] = field(default_factory=list)
    computed: int = 0

    @property
    def is_done(self) -> bool:
        return self.computed == PROMPT_LEN + self.request.max_tokens - 1


def schedule_traffic(suffix: str = "") -> Iterator[tuple[Schedule, list[RunningRequest]]]:
    """Each step, with its requests as they are before it. A step prefills or decodes. `suffix` ends each id."""
    free = list(range(SPARE_BLOCK - 1, 0, -1))
    live: list[RunningRequest] = []
    for step in count():
        done, live = [each for each in live if each.is_done], [each for each in live if not each.is_done]
        free += [block for each in done for block in (each.state_block, *each.kv_blocks)]
        new = [RunningRequest(each, each.name + suffix, free.pop()) for each in TRAFFIC if each.arrives == step]
        live += new
        if not live:
            return
        batch, query_len = (new, PROMPT_LEN) if new else (live, 1)
        grown: list[tuple[str, Blocks]] = []
        for each in batch:
            if needed := -(-(each.computed + query_len) // BLOCK_SIZE) - len(each.kv_blocks):
                each.kv_blocks += [free.pop() for _ in range(needed)]
                grown.append((each.req, [each.kv_blocks[-needed:], []]))
        schedule = Schedule(
            reqs=[each.req for each in batch],
            num_scheduled_tokens=np.full(len(batch), query_len),
            num_computed_tokens=np.array([each.computed for each in batch]),
            num_logits=np.ones(len(batch), np.int64),
            is_prefilling=np.full(len(batch), bool(new)),
            num_tokens_after_padding=len(new) * PROMPT_LEN or min(size for size in GRAPH_SIZES if size >= len(batch)),
            finished=[each.req for each in done],
            admitted=[(_describe(each), [list(each.kv_blocks), [each.state_block]]) for each in new],
            appended=[] if new else grown,
        )
        yield schedule, batch
        for each in batch:
            each.computed += query_len


def _describe(running: RunningRequest) -> NewRequest:
    request = running.request
    sampling = {"temperature": request.temperature, "top_k": TOP_K, "max_tokens": request.max_tokens, "logprobs": 0}
    greedy = not request.temperature
    return NewRequest(running.req, request.tokens, PROMPT_LEN, greedy=greedy, sampling=sampling, standard_sampler=True)
