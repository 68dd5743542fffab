"""Records of live weights that the rig cannot produce. tests/hooks/vllm/test_weights.py has the rest, on real vLLM."""

import json
import random
from dataclasses import replace

import pytest

from tapreport.analyze.diff.weights import diff_weights
from tapreport.analyze.reader.runs import open_tap
from tapreport.tap.format.records import Coordinates
from tapreport.tap.format.weights import LOAD, WAKE, Weight, WeightsRecord
from tests.toy import TWINS, Toy, edit_lines, header

NORM = Weight("layers.3.norm.weight", "float32", [4], "a", 2.0, replicated=True)
EXPERTS = Weight("layers.5.experts.w2", "float32", [2, 4], "b", 3.0)


def send(recorder, step, record):
    recorder._sender.link._writer._history.write_after(step, record.encode(step))


def serve(tap, head, *records):
    """One step after each record."""
    toy = Toy(tap, head, req="no fingerprints")
    for step, tensors in enumerate(records):
        send(toy.recorder, step, WeightsRecord([WAKE if step else LOAD], step, 0, tensors))
        toy.step(TWINS, step + 1)
    toy.recorder.close()
    return tap


def test_a_majority_names_the_odd_rank_once(tap, report):
    for rank in range(3):
        tensors = [replace(NORM, hash="odd") if rank == 1 else NORM, replace(EXPERTS, hash=str(rank))]
        serve(tap, header(rank, 3), tensors, tensors)
    assert report(tap).kinds == ["weights_differ"]
    assert report(tap).first("step", "rank", "layer", "tensor") == (1, 1, 3, NORM.name)


@pytest.mark.parametrize(("moe", "odd", "code"), [(False, EXPERTS, 1), (True, EXPERTS, 0), (True, NORM, 1)])
def test_replicas_hold_the_same_weights_but_share_out_experts(tap, report, moe, odd, code):
    for dp in range(2):
        head = replace(header(moe=moe), rank=dp, coords=Coordinates(0, 0, dp), sizes=Coordinates(1, 1, 2))
        serve(tap, head, [replace(each, hash=str(dp)) if each is odd else each for each in (NORM, EXPERTS)])
    assert (report(tap).code, report(tap).kinds) == (code, ["weights_differ"] * code)


def test_scratch_space_and_balanced_experts_may_change(tap, report):
    store, experts = (
        Weight("scratch", "float32", [4], "c", 1.0, buffer=True, moves=True),
        replace(EXPERTS, moves=True),
    )
    serve(tap, header(), [store, experts], [replace(store, hash="d", nonfinite=1), replace(experts, hash="e")])
    assert (report(tap).code, report(tap).kinds, report(tap).rows["weights"]) == (0, ["weights_nonfinite"], 4)


def test_weights_alone_are_not_a_clean_report(tap, report):
    assert report(serve(tap, header(), [NORM]), "--steps", "100-").code == 3


def test_weights_that_are_not_finite_need_no_request(tap, report):
    recorder = Toy(tap).recorder
    send(recorder, 0, WeightsRecord([LOAD], 0, 0, [NORM, replace(EXPERTS, nonfinite=1)]))
    recorder.close()
    assert (report(tap).code, *report(tap).first("kind", "tensor")) == (1, "weights_nonfinite", EXPERTS.name)


def test_a_damaged_record_is_read_or_refused_by_line(tap, report):
    path = serve(tap, header(), [NORM, EXPERTS]) / "tap-rank0.jsonl"
    good, rng = path.read_bytes().splitlines(keepends=True), random.Random(0)
    for _ in range(150):
        line = json.loads(good[1])
        target = rng.choice([line["live_weights"], *line["live_weights"]["tensors"]])
        target[rng.choice(list(target))] = rng.choice([None, -1, 1 << 63, 1e308, "{}", [], [-4], [[]], {}, True])
        edit_lines(path, lambda _, line=line: [good[0], json.dumps(line).encode() + b"\n", *good[2:]])
        if (result := report(tap)).code == 2:
            assert "tap-rank0.jsonl, line 2" in result.err
        else:
            run = open_tap(tap).choose(None)
            compared = diff_weights(run, run)
            assert compared is None or not compared.differ
