"""A long life: the recorder and its ledger, driven as the hooks drive them, with requests coming and going."""

import gc
import json
import logging
import sys
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tapreport.tap.capture import Limits
from tapreport.tap.frame import Arrival
from tapreport.tap.ledger.auditor import Cache
from tapreport.tap.ledger.tables import Holding, Policy
from tapreport.tap.record import Admission, Checkpoint
from tapreport.tap.recorder import Recorder
from tapreport.tap.rows import Batch
from tapreport.tap.settings import Settings
from tests.toy import header

STEPS = 100_000
FAULT_STEP = 20_000
BUDGET = 8 << 20
SEATS, PAGE, BLOCKS, WIDTH = 3, 32, 16, 16


@dataclass
class Live:
    req: str
    block: int
    end: int
    pos: int = 0
    token: int = 0


class Churn:
    """Each request has a prompt of one token and one page, and lives for up to 30 steps."""

    def __init__(self, folder):
        head = replace(header(), checkpoints=[Checkpoint("L0.kv", 0)], level="light")
        settings, limits = Settings(folder=folder, max_bytes=BUDGET), Limits(SEATS, SEATS)
        self.recorder = Recorder(settings, head, limits, torch.device("cpu"), logging.getLogger("churn"))
        self.recorder.arm(head)
        self.cache = torch.zeros(BLOCKS, PAGE, 1, WIDTH)
        self.recorder.auditor.bind({0: Cache({"L0.kv": self.cache}, Policy(PAGE, BLOCKS, 1))})
        self.dice, self.free, self.live = np.random.default_rng(0), deque(range(1, BLOCKS)), {}

    def step(self, number):
        recorder, ones = self.recorder, np.ones(SEATS, np.int64)
        ended = [self.live.pop(seat) for seat in list(self.live) if self.live[seat].pos == self.live[seat].end]
        recorder.finish([each.req for each in ended])
        recorder.close_rows([each.req for each in ended])
        self.free.extend(each.block for each in ended)
        recorder.next_step()
        for seat in set(range(SEATS)) - self.live.keys():
            new = Live(f"r{number}-{seat}", self.free.popleft(), int(self.dice.integers(2, 30)), token=number + seat)
            recorder.admit(seat, Arrival(Admission(new.req, [new.token], 1)))
            recorder.auditor.admit(Holding(seat, new.req, 0, [[new.block]]))
            self.live[seat] = new
        live = [self.live[seat] for seat in range(SEATS)]
        blocks, positions, tokens = np.array([(each.block, each.pos, each.token) for each in live]).T.copy()
        batch = Batch([each.req for each in live], np.arange(SEATS), ones, ones, positions == 0, positions, SEATS)
        recorder.begin(batch)
        self.cache.numpy()[blocks, positions, 0] = (tokens * PAGE + positions)[:, None]
        picks = self.dice.integers(1000, size=SEATS)
        notes = {"tokens": tokens, "positions": positions, "computed": positions, "seq_lens": positions + 1}
        for name, values in (notes | {"sampled": picks[:, None], "num_sampled": ones}).items():
            recorder.capture.note(name, torch.from_numpy(values))
        slots = recorder.capture.note("slots0", torch.from_numpy(blocks * PAGE + positions))
        recorder.auditor.after_forward(batch, [torch.from_numpy(blocks[:, None])], {0: slots})
        recorder.commit()
        for each, pick in zip(live, picks.tolist(), strict=True):
            each.pos, each.token = each.pos + 1, pick

    def memory(self):
        """Python's live blocks, and the resident size, which shows arrays too."""
        self.recorder.drain()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return np.array([sys.getallocatedblocks(), pages * 4096])


@pytest.mark.slow
def test_memory_is_flat_and_the_budget_holds_with_the_first_fault_kept(tap, report):
    churn, memory, largest = Churn(tap), {}, 0
    for step in range(1, STEPS + 1):
        if step in (FAULT_STEP, STEPS // 2):
            churn.cache[churn.live[0].block, 0] += 1
        churn.step(step)
        if step % 200 == 0:
            churn.recorder.drain()  # an engine's step is slow enough for the writer
            largest = max(largest, sum(path.stat().st_size for path in tap.iterdir()))
        if step in (STEPS // 10, STEPS):
            memory[step] = churn.memory()
    churn.recorder.close()

    blocks, resident = memory[STEPS] - memory[STEPS // 10]
    assert blocks < 2000  # of 17,000 requests that came and went
    assert resident < 8 << 20
    assert BUDGET * 0.8 < largest <= BUDGET
    assert all(json.loads(path.read_bytes().partition(b"\n")[0])["header"] for path in tap.iterdir())
    result = report(tap)
    assert [(fault["kind"], fault["evidence"]["steps"][1]) for fault in result.faults] == [("kv_changed", FAULT_STEP)]
    assert (result.json["steps"]["last"], "recorder_error" in result.kinds) == (STEPS, False)
    around = report(tap, "--steps", f"{FAULT_STEP - 300}-{FAULT_STEP + 300}")
    assert (around.code, around.json["steps"]["count"]) == (1, 601)
