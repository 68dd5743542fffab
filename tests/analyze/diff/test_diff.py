"""`diff` on the real recorder with made-up tensors: alignment, shards, verdicts and messy input."""

import subprocess
import sys

import pytest
import torch

from tapreport.tap.format.records import LOCAL, SHARDED, Checkpoint
from tapreport.tap.format.step_range import StepRange
from tests.toy import NAMES, WIDTH, Ask, Toy, edit_lines, header, record, scale

ASKS = (Ask("a"), Ask("b", (7, 8)))


@pytest.fixture
def good(tmp_path):
    return record(tmp_path / "good", ASKS)


def sharded(folder, ranks, *tampers, layout=SHARDED, **settings):
    """The toy's `kv` rows, cut into a piece for each rank."""
    for rank in range(ranks):

        def cut(step, at_rank, rows, tensors, rank=rank):
            for name in NAMES[::3]:
                tensors[name] -= rank  # what the toy adds to tell its ranks apart
            for tamper in tampers:
                tamper(step, at_rank, rows, tensors)

        table = [
            Checkpoint(c.name, c.layer, layout, rank, ranks) if c.name.endswith("kv") else c
            for c in header().checkpoints
        ]
        toy = Toy(folder, header(rank, ranks, checkpoints=table), [cut], **settings)
        take = toy.recorder.record_checkpoint
        toy.recorder.record_checkpoint = lambda name, x, *rest, take=take, rank=rank: take(
            name, x.chunk(ranks, 1)[rank].contiguous() if name.endswith("kv") else x, *rest
        )
        toy.run(ASKS)
    return folder


def test_rows_pair_by_prefix_whatever_their_step_and_id(good, tap, report):
    record(tap, [Ask("stranger", (9, 9)), Ask("x", (7, 8), start=4), Ask("y", start=2, steps=5)])
    result = report("diff", good, tap)
    assert (result.code, result.rows["rows"]) == (0, 9 + 7)
    assert "9 rows of the bad run" in result.unchecked


def test_no_shared_prefix_is_inconclusive(good, tap, cli):
    result = cli("diff", good, record(tap, [Ask("stranger", (9, 9))]))
    assert (result.code, result.out.startswith("INCONCLUSIVE  nothing to compare")) == (3, True)


def test_the_earliest_position_leads_and_independent_faults_follow(good, tap, report, cli, tmp_path):
    record(tap, ASKS, scale(1.04, 6, "a", "L0.mlp.in"), scale(0, 3, "b", "L2.mlp.out"), scale(2, 5, "b", "logits"))
    result = report("diff", good, tap)
    found = [(f["req"], f["step"], f["pos"], f["checkpoint"], f["evidence"]["pattern"]["name"]) for f in result.faults]
    assert found == [("b", 3, 3, "L2.mlp.out", "zeroed"), ("a", 6, 7, "L0.mlp.in", "scaled")]
    assert report("diff", good, tap, "--req", "a").first("checkpoint") == ("L0.mlp.in",)
    assert report("diff", good, tap, "--steps", "1-2").code == 0
    text = cli("diff", good, tap, "--html", tmp_path / "page.html").out
    assert text.startswith(
        "FAULT  the bad run diverges from the good run at L2.mlp.out    step 3 · rank 0 · position 3"
    )
    assert 'class="gross at-first"' in (tmp_path / "page.html").read_text()


def test_one_zeroed_row_in_a_thousand(tmp_path, report):
    asks = [Ask(f"r{n}", tuple(range(n, n + 12)), steps=60) for n in range(15)]
    good, bad = record(tmp_path / "good", asks), record(tmp_path / "bad", asks, scale(0, 41, "r9", "L1.kv"))
    result = report("diff", good, bad)
    assert (result.rows["rows"], len(result.faults), *result.first("req", "step")) == (1065, 1, "r9", 41)


def test_a_blip_that_does_not_stay_out_is_unexplained(good, tap, report):
    assert report("diff", good, record(tap, ASKS, scale(1.0015, 3, "a", "L0.mlp.in"))).kinds == ["unexplained"]


def test_logits_that_lack_the_usual_offset_have_the_usual_error(tmp_path, report):
    """GPT-2's are near -100 in most rows. Rounding moves that offset, which is all of a row where it is near 0."""

    def offset(error):
        def tamper(step, rank, rows, tensors):
            tensors["logits"] += error - 100
            tensors["logits"][rows["a"]] += 100 * (step == 3)

        return tamper

    good, near, far = (record(tmp_path / str(error), ASKS, offset(error)) for error in (0, 0.004, 0.5))
    assert [report("diff", good, each).code for each in (near, far)] == [0, 1]


def test_shards_add_up_and_a_bad_one_is_named(good, tmp_path, report):
    two, four = sharded(tmp_path / "two", 2, vectors=StepRange()), sharded(tmp_path / "four", 4)
    for result in (report("diff", good, two), report("diff", two, four)):
        assert (result.code, "at 10 checkpoints" in result.json["checks"][0]["detail"]) == (0, True)

    def second_half(step, rank, rows, tensors):
        tensors["L1.kv"][:, WIDTH // 2 :] *= 3

    for name, settings in {"sketched": {}, "dumped": {"vectors": StepRange()}}.items():
        result = report("diff", two, sharded(tmp_path / name, 2, second_half, **settings))
        assert result.findings[0]["evidence"]["pattern"] == {"name": "one_shard", "shard": 1}
        assert result.findings[0]["evidence"]["exact"] == bool(settings)


def test_partial_sums_compare_only_with_as_many_parts(good, tmp_path, report):
    two = sharded(tmp_path / "two", 2, layout=LOCAL)
    result = report("diff", good, two)
    assert (result.code, "kv (3)" in result.unchecked) == (0, True)
    faulty = sharded(tmp_path / "faulty", 2, scale(2, 3, "a", "L1.kv"), layout=LOCAL)
    assert report("diff", two, faulty).first("checkpoint") == ("L1.kv",)


def test_one_ranks_copy(good, tap, report):
    result = report("diff", good, sharded(tap, 4, scale(2, 3, "a", "L1.mlp.out", rank=2)))
    assert result.first("checkpoint", "rank") == ("L1.mlp.out", 2)
    assert "Rank 2's copy is off" in result.findings[0]["message"]


def test_another_requests_row(good, tap, report):
    def borrow(step, rank, rows, tensors):
        if step == 4:
            tensors["L1.kv"][rows["a"]] = tensors["L1.kv"][rows["stranger"]]

    result = report("diff", good, record(tap, [*ASKS, Ask("stranger", (9, 9))], borrow))
    assert result.findings[0]["evidence"]["pattern"] == {"name": "other_row", "req": "stranger", "pos": 4}


@pytest.mark.parametrize(("gap", "code", "kind"), [(1e-6, 0, "token_tie"), (1.0, 1, "run_mismatch")])
def test_a_flip_is_a_tie_only_at_a_near_tie(tmp_path, report, gap, code, kind):
    def favour(token):
        def tamper(step, rank, rows, tensors):
            if step == 3:
                tensors["logits"][rows["a"], :2] = 5
                tensors["logits"][rows["a"], token] += gap
                tensors["picks"][rows["a"]] = token

        return tamper

    result = report("diff", record(tmp_path / "good", ASKS, favour(0)), record(tmp_path / "bad", ASKS, favour(1)))
    assert (result.code, result.kinds, *result.first("pos")) == (code, [kind], 4)
    assert result.rows["rows"] == 5 + 9  # and nothing after the flip


def test_a_temperature_in_the_sampler(good, tap, report):
    toy = Toy(tap)
    note = toy.recorder.record_processed_logits
    toy.recorder.record_processed_logits = lambda logits: note(logits / 0.8)
    toy.run(ASKS)
    result = report("diff", good, tap)
    assert result.first("kind") == ("logprob_mismatch",)
    assert result.findings[0]["evidence"]["pattern"]["temperature"] == pytest.approx(0.8, abs=1e-3)


def test_another_layout_is_no_fault_unless_the_code_is_the_same(good, tmp_path, report):
    def reverse(step, rank, rows, tensors):
        for name in NAMES[::3]:
            tensors[name].copy_(tensors[name].flip(1))

    other = {"versions": {"vllm": "other"}}
    result = report("diff", good, record(tmp_path / "other", ASKS, reverse, head=other))
    assert (result.code, "kv: the two lay it out differently" in result.unchecked) == (0, True)
    assert report("diff", good, record(tmp_path / "same", ASKS, reverse)).first("checkpoint") == ("L0.kv",)
    both = record(tmp_path / "both", ASKS, reverse, scale(2, None, "a", "L2.mlp.out"), head=other)
    assert report("diff", good, both).first("checkpoint") == ("L2.mlp.out",)


def test_quantised_against_plain_is_inconclusive_unless_it_is_not_finite(good, tmp_path, report):
    fp8 = {"quantized": True, "engine": {"quantization": "fp8"}}
    plain = record(tmp_path / "plain", ASKS, head=fp8)
    far, nan = (record(tmp_path / str(k), ASKS, scale(k, None, "a", "L1.kv"), head=fp8) for k in (9, torch.nan))
    assert [report("diff", good, each).code for each in (plain, far, nan)] == [3, 3, 1]
    assert report("diff", plain, far).code == 1


def test_runs_that_are_broken_alike_are_not_clean(tmp_path, report):
    runs = [record(tmp_path / name, ASKS, scale(torch.nan, 3, "a", "L1.kv")) for name in "ab"]
    result = report("diff", *runs)
    assert (result.code, *result.first("kind", "checkpoint")) == (3, "nonfinite_in_both", "L1.kv")


def test_missing_evidence_is_inconclusive(good, tap, tmp_path, report):
    (sharded(tap, 2) / "tap-rank1.jsonl").unlink()
    assert (report("diff", good, tap).code, report("diff", tap, good).kinds) == (3, ["missing_rank"])
    edit_lines(record(tmp_path / "gap", ASKS) / "tap-rank0.jsonl", lambda lines: lines[:3] + lines[4:])
    assert report("diff", good, tmp_path / "gap").kinds == ["missing_steps"]


def test_two_runs_in_one_folder(good, cli, report):
    record(good, ASKS, scale(2, 3, "a", "L1.kv"), head={"run": "second", "started": 2.0})
    refused = cli("diff", good, good)
    assert (refused.code, "--good-run" in refused.err, "first, second" in refused.err) == (2, True, True)
    assert report("diff", good, good, "--good-run", "first").first("checkpoint") == ("L1.kv",)


def test_bad_input_is_named(good, tmp_path, cli):
    (tmp_path / "glm53.jsonl").write_text('{"header": true, "rank": 0}\n')
    for args, words in [([tmp_path / "none"], "does not exist"), ([tmp_path / "glm53.jsonl"], "glm53")]:
        result = cli("diff", good, *args)
        assert (result.code, words in result.err, "Traceback" in result.err) == (2, True, False)
    assert cli("diff", good, good, "--steps", "x").code == 2


@pytest.mark.slow
def test_fingerprints_need_no_torch(good):
    code = "import sys; sys.modules['torch'] = None; from tapreport.analyze.cli import main; main()"
    assert subprocess.run([sys.executable, "-c", code, "diff", good, good], capture_output=True).returncode == 0
