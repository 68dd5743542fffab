from dataclasses import replace

import pytest
import torch

from tapreport.analyze.checks.query import Query
from tapreport.analyze.checks.run import build_report
from tapreport.analyze.result.finding import Verdict
from tapreport.selftest import shapes, timing
from tapreport.selftest.environment import find_environment
from tapreport.selftest.shapes import SHAPES, DecodeSteps
from tapreport.selftest.summary import selftest_result

pytestmark = pytest.mark.slow

HYBRID = replace(SHAPES[2], layers=8, kv_heads=1, head_size=8, vocab_size=100, conv_window=(3, 16), state_elements=256)


@pytest.fixture
def timed(gpu, tmp_path, monkeypatch):
    """Each step takes the simulated device 0.4 ms."""
    real = DecodeSteps.step
    monkeypatch.setattr(DecodeSteps, "step", lambda self: (real(self), torch.cuda._sleep(400_000)))
    monkeypatch.setattr(timing, "SHAPES", [HYBRID])
    monkeypatch.setattr(timing, "BATCHES", [2])
    return lambda: selftest_result(find_environment("cpu"), list(timing.time_shapes(gpu, tmp_path)), 0)


def test_only_the_step_is_timed_and_a_missed_target_is_no_fault(timed):
    result = timed()
    ((measured,), (note,)) = result.fields["timings"], result.findings
    assert (measured.device_ms, measured.target_ms, note.kind) == (0.4, 0.3, "target_missed")
    assert result.verdict is Verdict.CLEAN


def test_a_step_that_waits_for_the_device_gets_no_time(timed, gpu, monkeypatch):
    monkeypatch.setattr(DecodeSteps, "step", lambda self: gpu.synchronize())
    assert [check.reason for check in timed().checks] == ["the host could not get ahead of the device"]


def test_a_shape_is_skipped_where_memory_is_short(timed, gpu):
    gpu.free = 500_000_000
    assert [check.reason for check in timed().checks] == ["it needs 1.1 GB of memory, and 0.5 GB is free"]


@pytest.mark.parametrize("shape", [HYBRID, replace(HYBRID, recurrent_groups=0, block_size=16)], ids=["hybrid", "dense"])
def test_decode_steps_are_healthy_over_new_blocks_and_new_requests(shape, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "empty", torch.zeros)  # old memory may hold NaN
    with DecodeSteps(shape, 3, torch.device("cpu"), tmp_path) as steps:
        for _ in range(60):
            steps.prepare()
            steps.step()
    report = build_report(tmp_path, Query())
    assert (report.verdict, report.fields["steps"].count) == (Verdict.CLEAN, 62), report.cause
    assert {"slots", "positions", "logprobs"} <= {check.name for check in report.checks if check.ran}


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_layers_that_overlap_stay_within_their_memory_and_apart(shape, tmp_path):
    steps = DecodeSteps(shape, 256, torch.device("meta"), tmp_path, cache_bytes=0)
    checkpoints, caches = steps._allocate_caches()
    views = list(caches[shape.recurrent_groups].views.values())
    assert len({each.layer for each in checkpoints}) == shape.layers
    assert views[0].untyped_storage().nbytes() <= shape.least_cache_bytes(256) < shapes.MOST_CACHE_BYTES
    assert (views[-1].storage_offset() - views[0].storage_offset()) * 2 > 1e9
