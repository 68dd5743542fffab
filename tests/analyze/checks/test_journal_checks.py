"""What the report finds in a journal, where the fingerprints are gone."""

import pytest
import torch

from tapreport.tap.format.weights import LOAD
from tapreport.tap.recorder import NamedTensor
from tests.toy import TWINS, Ask, Toy, record, scale

CROWD = [Ask(name, (n,), steps=12) for n, name in enumerate(("a", "b", "c", "d"))]
LAST = "L2.mlp.out"


def journal(tap, *args, **options):
    record(tap, *args, output="journal", **options)
    for evidence in tap.glob("*.step*.jsonl"):
        evidence.unlink()
    return tap


def shift(name, step, req, rank):
    def tamper(at_step, at_rank, rows, tensors):
        tensors[name][rows[req]] += (at_step, at_rank) == (step, rank)

    return tamper


def freeze(name, req):
    def tamper(step, rank, rows, tensors):
        tensors[name][rows[req]] = 1 if step >= 4 else tensors[name][rows[req]]

    return tamper


def jitter(size):
    def tamper(step, rank, rows, tensors):
        tensors[LAST] *= 1 + rank * size * torch.randn(tensors[LAST].shape, generator=torch.manual_seed(step))

    return tamper


@pytest.mark.parametrize(
    ("asks", "tamper", "expected"),
    [
        (CROWD, scale(torch.inf, 5, "b", "L1.mlp.in", rank=2), ("nonfinite", 5, "b", "L1.mlp.in")),
        (CROWD, freeze("L1.mlp.in", "b"), ("frozen", 5, "b", "L1.mlp.in")),
        (TWINS, scale(2, 5, "two", "L1.kv"), ("pair_split", 5, "two", "L1.kv")),
        (CROWD, scale(1.5, 5, "b", LAST, rank=2), ("rank_checkpoint", 5, "b", LAST)),
        (CROWD, shift("slots0", 5, "b", 2), ("rank_slots", 5, "b", None)),
        (CROWD, shift("tokens", 5, "b", 2), ("rank_fed", 5, "b", None)),
        (CROWD, shift("picks", 12, "b", 2), ("sampler", 12, "b", None)),
    ],
)
def test_a_fault_keeps_its_place(tap, report, asks, tamper, expected):
    result = report(journal(tap, asks, tamper, ranks=3))
    assert (result.code, result.first("kind", "step", "req", "checkpoint")) == (1, expected)
    assert {each["req"] for each in result.faults} == {expected[2]}
    assert report(tap, "--req", asks[-1].id).faults == []


def test_ranks_that_round_differently_are_clean_and_a_lasting_difference_is_not(tap, report):
    for size, code in ((0.01, 0), (0.5, 1)):
        folder = journal(tap / str(size), CROWD, jitter(size), ranks=2, head={"dtype": "bfloat16"})
        assert report(folder).code == code


@pytest.mark.parametrize("tamper", [scale(1.04, 5, "b", LAST, rank=1), scale(1.001, 5, "b", "logits", rank=1)])
def test_a_difference_that_a_digest_cannot_judge_is_inconclusive(tap, report, tamper):
    result = report(journal(tap, CROWD, tamper, ranks=2, head={"dtype": "bfloat16"}))
    assert (result.code, result.first("kind", "step")) == (3, ("unexplained", 5))
    assert "--level light" in result.findings[0]["next"]


def test_digests_alone_are_not_clean(tap, report):
    (journal(tap, CROWD, ranks=2) / "tap-rank0.jsonl").unlink()
    assert (report(tap).code, report(tap).kinds) == (3, ["missing_rank"])


def test_diff_says_which_steps_had_no_fingerprints(tap, report):
    asks = [Ask("long", steps=200)]
    good, bad = record(tap / "good", asks), record(tap / "bad", asks, max_bytes=200_000)
    result = report("diff", good, bad)
    assert (result.code, "steps of the bad run kept only as a journal" in result.unchecked) == (0, True)
    assert report("diff", good, bad, "--req", "long").code == 3


def test_a_deleted_segment_is_missed_even_if_the_one_after_it_has_no_step(tap, report):
    toy = Toy(tap, max_bytes=200_000)
    for step in range(1, 200):
        toy.step([Ask("long", steps=300)], step)
        if toy.recorder._sender.link._writer._history.segments.needs_segment():
            break
    toy.recorder.record_weights([NamedTensor("w", torch.ones(2))], [LOAD], 0)
    toy.recorder.close()
    assert report(tap).code == 0
    toy.path.unlink()
    assert (report(tap).code, report(tap).kinds) == (3, ["missing_steps"])
