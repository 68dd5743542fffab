"""The recorder's calls, as an engine with a KV cache makes them: in ways that vLLM does not, and with mistakes."""

import json
import logging
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tapreport.tap import kernels
from tapreport.tap.format.records import Checkpoint, NewRequest
from tapreport.tap.format.weights import LOAD
from tapreport.tap.messages.block_tables import CacheGroupSpec
from tapreport.tap.recorder import CacheGroup, Limits, NamedTensor, NoKernelsError, Recorder
from tapreport.tap.settings import Settings
from tests.toy import header

BLOCK_SIZE, NUM_BLOCKS, WIDTH = 4, 12, 8
PROMPT = [1, 2, 3, 4]


class Engine:
    """One layer. A row of its cache depends on the token and the position, and each request samples token 7."""

    def __init__(self, folder, null_block=0, max_num_reqs=4, own_process=False, **settings):
        head = replace(header(), checkpoints=[Checkpoint("L0.kv", 0)], level="light")
        limits, log = Limits(max_num_reqs, 32), logging.getLogger("engine")
        settings = Settings(folder=folder, **settings)
        self.recorder = Recorder(settings, head, limits, torch.device("cpu"), log, may_wait=not own_process)
        self.path = self.recorder.arm(head)
        self.cache = torch.zeros(NUM_BLOCKS, BLOCK_SIZE, 1, WIDTH)
        spec = CacheGroupSpec(BLOCK_SIZE, NUM_BLOCKS, 3, null_block=null_block)
        self.recorder.bind_caches({0: CacheGroup({"L0.kv": self.cache}, spec)})
        self.tokens, self.computed, self.blocks = {}, {}, {}

    def add(self, req, blocks, prompt=PROMPT):
        self.tokens[req], self.computed[req] = list(prompt), 0
        self.recorder.add_request(NewRequest(req, list(prompt), len(prompt)))
        self.set_blocks(req, blocks)

    def set_blocks(self, req, blocks):
        self.blocks[req] = blocks
        self.recorder.update_blocks(req, [list(blocks)], num_computed_tokens=self.computed[req])

    def finish(self, req):
        del self.tokens[req]
        self.recorder.finish_requests([req])

    def step(self, omit=None):
        reqs = list(self.tokens)
        computed, ends = np.array([(self.computed[req], len(self.tokens[req])) for req in reqs]).T.copy()
        rows = [(req, pos) for req in reqs for pos in range(self.computed[req], len(self.tokens[req]))]
        ids, positions = torch.tensor([(self.tokens[req][pos], pos) for req, pos in rows]).T
        slots = torch.tensor([self.blocks[req][pos // BLOCK_SIZE] * BLOCK_SIZE + pos % BLOCK_SIZE for req, pos in rows])
        self.cache.view(-1, WIDTH)[slots] = (ids * 100.0 + positions)[:, None]
        recorder, ones = self.recorder, np.ones(len(reqs), np.int64)
        recorder.begin_step()
        recorder.record_batch(
            reqs,
            num_scheduled_tokens=ends - computed,
            num_computed_tokens=computed,
            num_logits=ones,
            is_prefilling=computed == 0,
            num_tokens_after_padding=len(rows),
        )
        seq_lens, on_device = torch.tensor(ends), torch.tensor(computed)
        calls = {
            "record_block_tables": lambda call: call([torch.tensor([self.blocks[req] for req in reqs])], seq_lens),
            "record_inputs": lambda call: call(
                input_ids=ids, positions=positions, seq_lens=seq_lens, num_computed_tokens=on_device
            ),
            "record_cache_writes": lambda call: call({0: slots}),
            "record_sampled": lambda call: call(torch.full((len(reqs), 1), 7), torch.tensor(ones)),
        }
        for name, make in calls.items():
            if name != omit:
                make(recorder.guarded(name, getattr(recorder, name)))
        recorder.end_step()
        recorder.drain()
        for req in reqs:
            self.computed[req] = len(self.tokens[req])
            self.tokens[req].append(7)


@pytest.mark.parametrize("omit", [None, "record_inputs", "record_block_tables", "record_cache_writes"])
def test_a_forgotten_call_is_never_clean(tap, report, omit):
    engine = Engine(tap)
    engine.add("a", [1, 2])
    for _ in range(3):
        engine.step(omit)
    engine.recorder.close()
    result = report(tap)
    assert (result.code, "recorder_error" in result.kinds) == ((3, True) if omit else (0, False))


def test_a_launch_that_fails_leaves_no_wrong_hashes_in_the_ledger(tap, report, monkeypatch):
    engine = Engine(tap)
    engine.add("a", [1, 2])
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(kernels.kernels_for("cpu", True), "fingerprint_cache", lambda *args: 1 / 0)
        engine.step()
    engine.step()
    engine.recorder.close()
    assert (report(tap).code, report(tap).faults) == (3, [])


@pytest.mark.parametrize("damaged", [False, True])
def test_a_live_request_may_swap_its_blocks_for_shared_ones(tap, report, damaged):
    engine = Engine(tap)
    engine.add("a", [1, 2])
    engine.add("b", [3, 4])
    engine.step()
    engine.step()
    engine.set_blocks("b", [1, 4])
    engine.add("c", [3, 5], prompt=[9, 9, 9])  # it gets the block that was given up
    engine.step()
    engine.cache[4, 0] += damaged  # a row that `b` kept through the swap
    engine.step()
    engine.recorder.close()
    result = report(tap)
    assert [(f["kind"], f["req"], f["pos"]) for f in result.findings] == [("kv_changed", "b", 4)] * damaged
    assert "4 rows were freed before they were re-checked" in result.unchecked


@pytest.mark.parametrize(("null_block", "kind"), [(None, "kv_changed"), (11, "kv_changed"), (0, "bad_slot")])
def test_block_0_is_real_unless_it_is_the_null_block(tap, report, null_block, kind):
    engine = Engine(tap, null_block)
    engine.add("a", [0, 2])
    engine.step()
    engine.cache[0, 1] += 1
    engine.step()
    engine.recorder.close()
    assert report(tap).kinds == [kind]


def test_a_request_that_ends_before_its_first_step_leaves_nothing_behind(tap, report):
    engine = Engine(tap)
    engine.add("a", [1, 2])
    engine.step()
    engine.add("aborted", [3, 4])
    engine.finish("aborted")
    engine.add("b", [3, 4], prompt=[5, 6])
    engine.step()
    engine.step()
    engine.recorder.close()
    assert (report(tap).code, report(tap).findings) == (0, [])


def test_a_table_may_be_set_and_extended_before_one_step(tap, report):
    engine = Engine(tap)
    engine.add("a", [1])
    engine.step()
    engine.set_blocks("a", [1])
    engine.blocks["a"].append(2)
    engine.recorder.update_blocks("a", [[2]])
    engine.step()
    engine.recorder.close()
    assert (report(tap).findings, report(tap).rows["slots"]) == ([], 5)


def test_requests_that_are_never_finished_are_an_error_and_no_fault(tap, report):
    engine = Engine(tap, max_num_reqs=2)
    engine.add("a", [1, 2])
    engine.add("b", [3, 4])
    engine.step()
    engine.recorder.guarded("a request", engine.add, in_step=False)("c", [5, 6])
    engine.recorder.close()
    result = report(tap)
    assert (result.code, result.kinds) == (3, ["recorder_error"])
    assert "finish_requests was not called" in result.out


def test_a_writer_in_another_process_writes_the_same_files(tmp_path, report):
    def serve(folder, own_process):
        engine = Engine(folder, own_process=own_process)
        engine.recorder.record_weights([NamedTensor("w", torch.ones(2, 2))], [LOAD], 0)
        engine.add("a-tapdump", [1, 2])
        engine.add("b", [3, 4])
        engine.step()
        engine.recorder.record_error("a checkpoint", "planted")
        engine.step()
        engine.cache[3, 2] += 1
        engine.finish("b")
        engine.recorder.add_request(NewRequest("embedded", [0], 1), torch.ones(1, WIDTH, dtype=torch.bfloat16))
        engine.step()
        engine.recorder.close()
        lines = [json.loads(line) for line in engine.path.read_bytes().splitlines()]
        return [line | {"time": 0} for line in lines], [path.read_bytes() for path in sorted(folder.glob("*.pt"))]

    direct = serve(tmp_path / "direct", own_process=False)
    assert serve(tmp_path / "copied", own_process=True) == direct
    assert report(tmp_path / "copied").first("kind", "req") == ("kv_changed", "b")
    assert len(direct[1]) == 3


@pytest.fixture
def no_compilers(monkeypatch):
    for name in ("gpu", "cpu"):
        monkeypatch.setitem(sys.modules, f"{kernels.__name__}.{name}", None)  # importing it now fails
    kernels.kernels_for.cache_clear()
    yield
    kernels.kernels_for.cache_clear()


def test_without_triton_a_gpu_is_refused_and_not_made_to_wait(tap, no_compilers):
    with pytest.raises(NoKernelsError, match=r"Triton kernels cannot be imported.*wait for the device"):
        Recorder(Settings(folder=tap), header(), Limits(1, 1), torch.device("cuda"), logging.getLogger("engine"))
    assert kernels.kernels_for("cuda", may_wait=True).BACKEND == "torch"


def test_without_numba_a_cpu_gets_the_plain_kernel_and_the_header_says_so(tap, no_compilers):
    engine = Engine(tap)
    engine.recorder.close()
    assert json.loads(engine.path.read_bytes())["kernels"] == "torch"
