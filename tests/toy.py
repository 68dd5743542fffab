"""Drives the real recorder with made-up tensors, for tests of the format and the report that need no engine."""

import logging
import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch

from tapreport.tap.format.records import SHARDED, Checkpoint, Coordinates, Header, NewRequest
from tapreport.tap.recorder import Limits, Recorder
from tapreport.tap.settings import Settings

WIDTH = 64
LAYERS = 3
NAMES = [f"L{n}.{part}" for n in range(LAYERS) for part in ("kv", "mlp.in", "mlp.out")]


@dataclass(frozen=True)
class Ask:
    id: str
    prompt: tuple = (1, 2, 3)
    start: int = 1
    steps: int = 8


TWINS = (Ask("one"), Ask("two"), Ask("other", (7, 8)))


def header(rank=0, ranks=1, **fields):
    table = [
        Checkpoint(name, int(name[1]), *((SHARDED, rank, ranks) if name.endswith("kv") and ranks > 1 else ()))
        for name in NAMES
    ]
    place = {"rank": rank, "coords": Coordinates(rank, 0, 0), "sizes": Coordinates(ranks, 1, 1)}
    model = {"level": "deep", "model": "toy", "dtype": "float32", "device": "cpu"}
    base = Header(run="first", started=1.0, checkpoints=[*table, Checkpoint("logits", masked=True)], **place, **model)
    return replace(base, **fields)


def scale(factor, step, req, name, rank=None):
    """A `tamper` that multiplies one row of one checkpoint. A step of None is every step."""

    def tamper(at_step, at_rank, rows, tensors):
        if step in (None, at_step) and rank in (None, at_rank) and req in rows:
            tensors[name][rows[req]] *= factor

    return tamper


class Toy:
    """One rank. A row's vectors depend only on its tokens so far, as a healthy model's do."""

    def __init__(self, folder, head=None, tampers=(), own_process=False, **settings):
        """A writer in its own process takes a while to start."""
        self.head, self.tampers = head or header(), tampers
        limits, log = Limits(max_num_reqs=16, max_num_tokens=256), logging.getLogger("toy")
        settings = Settings(folder=folder, **settings)
        self.recorder = Recorder(settings, self.head, limits, torch.device("cpu"), log, may_wait=not own_process)
        self.path = self.recorder.arm(self.head)
        self.tokens, self.computed, self.number = {}, {}, 0

    def run(self, asks=TWINS):
        for step in range(1, max(ask.start + ask.steps for ask in asks)):
            self.step(asks, step)
        self.recorder.close()

    def step(self, asks, step):
        self.recorder.finish_requests([ask.id for ask in asks if ask.start + ask.steps == step])
        live = [ask for ask in asks if ask.start <= step < ask.start + ask.steps]
        for ask in live:
            if ask.start == step:
                self.tokens[ask.id], self.computed[ask.id] = list(ask.prompt), 0
                self.recorder.add_request(NewRequest(ask.id, list(ask.prompt), len(ask.prompt), greedy=True))
        if live:
            self._forward([ask.id for ask in live])

    def _forward(self, reqs):
        self.number += 1
        computed = np.array([self.computed[req] for req in reqs])
        counts = np.array([len(self.tokens[req]) for req in reqs]) - computed
        spots = [(req, pos) for req in reqs for pos in range(self.computed[req], len(self.tokens[req]))]
        values = torch.stack([self._vectors(self.tokens[req][: pos + 1]) for req, pos in spots], 1)
        tensors = dict(zip([*NAMES, "logits"], values, strict=True))
        last = np.cumsum(counts) - 1
        ints = {
            "tokens": torch.tensor([self.tokens[req][pos] for req, pos in spots]),
            "positions": torch.tensor([pos for _, pos in spots]),
            "slots0": torch.tensor([1000 * reqs.index(req) + pos for req, pos in spots]),
            "picks": tensors["logits"].argmax(1),
        }
        for tamper in self.tampers:
            tamper(self.number, self.head.rank, dict(zip(reqs, last.tolist(), strict=True)), tensors | ints)

        recorder, picks = self.recorder, ints["picks"][last]
        recorder.begin_step()
        recorder.record_batch(
            reqs,
            num_scheduled_tokens=counts,
            num_computed_tokens=computed,
            num_logits=np.ones_like(counts),
            is_prefilling=computed == 0,
            num_tokens_after_padding=len(spots),
        )
        if recorder._open:  # or else it is switched off
            for name in NAMES:
                recorder.record_checkpoint(name, tensors[name])
            recorder.record_inputs(
                input_ids=ints["tokens"],
                positions=ints["positions"],
                seq_lens=torch.tensor(computed + counts),
                num_computed_tokens=torch.tensor(computed),
            )
            recorder.record_cache_writes({0: ints["slots0"]})
            recorder.record_logits("logits", tensors["logits"][last])
            recorder.record_processed_logits(tensors["logits"][last])
            recorder.record_sampled(picks[:, None], torch.ones_like(picks))
            recorder.end_step()
        for req, pick in zip(reqs, picks.tolist(), strict=True):
            self.computed[req] = len(self.tokens[req])
            self.tokens[req].append(pick)

    def _vectors(self, prefix):
        random = np.random.default_rng(zlib.crc32(repr(prefix).encode()))
        values = torch.from_numpy(random.standard_normal((len(NAMES) + 1, WIDTH), np.float32))
        values[0 : len(NAMES) : 3] += self.head.rank  # the sharded ones
        return values


def record(folder, asks=TWINS, *tampers, ranks=1, head=None, **settings):
    for rank in range(ranks):
        Toy(folder, header(rank, ranks, **head or {}), tampers, **settings).run(asks)
    return folder


def edit_lines(path, edit):
    path.write_bytes(b"".join(edit(path.read_bytes().splitlines(keepends=True))))
