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

from tapreport.tap.capture.cache_reader import CacheGroup
from tapreport.tap.capture.step_buffer import Limits
from tapreport.tap.format.records import Checkpoint, NewRequest
from tapreport.tap.messages.block_tables import CacheGroupSpec
from tapreport.tap.recorder import Recorder
from tapreport.tap.settings import Settings
from tests.toy import header

STEPS = 50_000
FAULT_STEP = 10_000
BUDGET = 4 << 20
MAX_NUM_REQS, BLOCK_SIZE, BLOCKS, WIDTH = 3, 32, 16, 16


@dataclass
class Live:
    req: str
    block: int
    end: int
    pos: int = 0
    token: int = 0


class Churn:
    """Each request has a prompt of one token and one block, and lives for up to 30 steps."""

    def __init__(self, folder):
        head = replace(header(), checkpoints=[Checkpoint("L0.kv", 0)], level="light")
        settings, limits = Settings(folder=folder, max_bytes=BUDGET), Limits(MAX_NUM_REQS, MAX_NUM_REQS)
        self.recorder = Recorder(settings, head, limits, torch.device("cpu"), logging.getLogger("churn"), may_wait=True)
        self.recorder.arm(head)
        self.cache = torch.zeros(BLOCKS, BLOCK_SIZE, 1, WIDTH)
        self.recorder.bind_caches({0: CacheGroup({"L0.kv": self.cache}, CacheGroupSpec(BLOCK_SIZE, BLOCKS, 1))})
        self.rng, self.free, self.live = np.random.default_rng(0), deque(range(1, BLOCKS)), {}

    def step(self, number):
        recorder, ones = self.recorder, np.ones(MAX_NUM_REQS, np.int64)
        ended = [
            self.live.pop(req_index)
            for req_index in list(self.live)
            if self.live[req_index].pos == self.live[req_index].end
        ]
        recorder.finish_requests([each.req for each in ended])
        self.free.extend(each.block for each in ended)
        recorder.begin_step()
        for req_index in set(range(MAX_NUM_REQS)) - self.live.keys():
            new = Live(
                f"r{number}-{req_index}", self.free.popleft(), int(self.rng.integers(2, 30)), token=number + req_index
            )
            recorder.add_request(NewRequest(new.req, [new.token], 1))
            recorder.update_blocks(new.req, [[new.block]], num_computed_tokens=0)
            self.live[req_index] = new
        live = [self.live[req_index] for req_index in range(MAX_NUM_REQS)]
        blocks, positions, tokens = np.array([(each.block, each.pos, each.token) for each in live]).T.copy()
        recorder.record_batch(
            [each.req for each in live],
            num_scheduled_tokens=ones,
            num_computed_tokens=positions,
            num_logits=ones,
            is_prefilling=positions == 0,
            num_tokens_after_padding=MAX_NUM_REQS,
        )
        recorder.record_block_tables([torch.from_numpy(blocks[:, None])], seq_lens := torch.from_numpy(positions + 1))
        self.cache.numpy()[blocks, positions, 0] = (tokens * BLOCK_SIZE + positions)[:, None]
        picks = self.rng.integers(1000, size=MAX_NUM_REQS)
        ids, computed = torch.from_numpy(tokens), torch.from_numpy(positions)
        recorder.record_inputs(input_ids=ids, positions=computed, seq_lens=seq_lens, num_computed_tokens=computed)
        recorder.record_cache_writes({0: torch.from_numpy(blocks * BLOCK_SIZE + positions)})
        recorder.record_sampled(torch.from_numpy(picks[:, None]), torch.from_numpy(ones))
        recorder.end_step()
        for each, pick in zip(live, picks.tolist(), strict=True):
            each.pos, each.token = each.pos + 1, pick

    def memory(self):
        """Python's live blocks, and the resident size, which shows arrays too."""
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return np.array([sys.getallocatedblocks(), pages * 4096])


@pytest.mark.slow
def test_memory_is_flat_and_the_budget_holds_with_its_faults_kept(tap, report):
    churn, memory, largest = Churn(tap), {}, 0
    churn.recorder._buffer.numbers.host.bytes.fill(0)  # or its fixed size would pass for growth, page by page
    for step in range(1, STEPS + 1):
        if step in (FAULT_STEP, STEPS // 2):
            churn.cache[churn.live[0].block, 0] += 1
        churn.step(step)
        if step % 200 == 0:
            largest = max(largest, sum(path.stat().st_size for path in tap.iterdir()))
        if step in (STEPS // 10, STEPS):
            memory[step] = churn.memory()
    churn.recorder.close()

    blocks, resident = memory[STEPS] - memory[STEPS // 10]
    assert blocks < 2000  # of 8,000 requests that came and went
    assert resident < 8 << 20
    assert BUDGET * 0.8 < largest <= BUDGET
    assert all(json.loads(path.read_bytes().partition(b"\n")[0])["header"] for path in tap.iterdir())
    result = report(tap)
    assert [(fault["kind"], fault["evidence"]["steps"][1]) for fault in result.faults] == [
        ("kv_changed", step) for step in (FAULT_STEP, STEPS // 2)
    ]
    assert (result.json["steps"]["last"], "recorder_error" in result.kinds) == (STEPS, False)
    around = report(tap, "--steps", f"{FAULT_STEP - 30}-{FAULT_STEP}")
    assert (around.code, around.json["steps"]["count"]) == (1, 31)
