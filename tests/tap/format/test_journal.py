"""A journal gives back what the full record has, less the fingerprints, in a small part of the room."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.simulated import Shape, SimulatedServer
from tapreport.analyze.reader.runs import open_tap
from tapreport.analyze.reader.stream import RankStream
from tapreport.tap.format.journal import encoder, prompts
from tapreport.tap.format.journal.columns import decode_column, encode_column, pack_ints, unpack_ints
from tapreport.tap.format.step_range import StepRange
from tests.toy import Ask, edit_lines, record

SMALL = Shape(layers=3, slots=100_000, max_num_reqs=80, max_num_tokens=512, max_model_len=4096)
INTS = st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 3), max_size=40)
COLUMNS = ("counts", "prefill", "host_computed", "device_computed", "seq_lens", "tokens", "positions")


@settings(derandomize=True, deadline=None)
@given(INTS, INTS)
def test_any_column_comes_back_whatever_was_predicted(values, other):
    values = np.array(values, np.int64)
    assert unpack_ints(pack_ints(values)).tolist() == values.tolist()
    for predicted in (np.array(other, np.int64), values, np.where(np.arange(len(values)) == 1, 7, values)):
        assert decode_column(encode_column(values, predicted), predicted).tolist() == values.tolist()


def test_prompts_come_back_when_their_sources_have_left_the_window(monkeypatch):
    monkeypatch.setattr(prompts, "WINDOW", 3000)
    rng, writer, reader = np.random.default_rng(0), prompts.PromptEncoder(), prompts.PromptDecoder()
    sent, shared = [rng.integers(1000, size=300)], 0
    for _ in range(300):
        start = sent[rng.integers(max(len(sent) - 20, 0), len(sent))][: rng.integers(600)]
        sent.append(np.append(start, rng.integers(1000, size=rng.integers(300))))
        prompt = writer.encode(sent[-1])
        shared += prompt[2]
        assert reader.decode(prompt).tolist() == sent[-1].tolist()
    assert shared > 10_000


def serve(folder, level, steps=90, batch=12, shape=SMALL, tamper=None, **options):
    """Prompts in chunks, after a shared one. Some requests are greedy."""
    server = SimulatedServer(folder, level, shape, inline=True, **options)
    system = server.words(700)
    for step in range(steps):
        while server.unfinished < batch:
            own = server.words(int(server.rng.integers(1, 200)))
            server.submit(np.append(system, own), int(server.rng.integers(2, 80)), greedy=len(own) % 3 == 0)
        server.tamper = tamper if tamper and step % 7 == 3 else lambda arrays: None
        server.step()
    server.recorder.close()
    return server


def steps_of(folder, steps=None):
    return [step for step, _ in RankStream(open_tap(folder).runs[-1].segments[0], steps or StepRange())]


def kept(step):
    samples = step.samples
    arrays = [*(getattr(step, name) for name in COLUMNS), samples.row, samples.sampled, samples.greedy]
    arrays += [samples.gap.astype(np.float16), samples.argmax[samples.greedy]]
    arrays += [samples.logprob.astype(np.float32), samples.allowed] if len(samples.row) else []
    facts = step.step, step.finished, step.admitted, step.reqs, step.audit, samples.events
    return facts, [array.tolist() for array in arrays]


def misbehave(arrays):
    arrays["input_ids"][0], arrays["positions"][-1], arrays["seq_lens"][0] = -5, 2**40, 3


@pytest.mark.parametrize("tamper", [None, misbehave])
def test_guard_and_thinned_segments_have_every_step_of_light(tmp_path, monkeypatch, tamper):
    monkeypatch.setattr(encoder, "KEYFRAME_LINES", 16)
    for name, level, size in (("light", "light", 1 << 30), ("guard", "guard", 1 << 30), ("thinned", "light", 600_000)):
        serve(tmp_path / name, level, tamper=tamper, max_bytes=size)
        for evidence in (tmp_path / name).glob("*.step*.jsonl"):
            evidence.unlink()
    whole = list(map(kept, steps_of(tmp_path / "light")))
    assert len(whole) == 90
    for name in ("guard", "thinned"):
        assert steps_of(tmp_path / name)[0].journal
        assert list(map(kept, steps_of(tmp_path / name))) == whole
        assert list(map(kept, steps_of(tmp_path / name, StepRange(70, 80)))) == whole[69:80]


@pytest.mark.parametrize(("rank", "share"), [(0, 1), (1, 1 / 4)])
def test_a_token_takes_32_bytes_and_an_uncached_prompt_token_4(tap, rank, share):
    server = serve(tap, "guard", 200, 64, replace(SMALL, rank=rank, ranks=2))
    (path,) = tap.iterdir()
    assert path.stat().st_size < (32 * server.generated + 4 * server.uncached) * share


def test_a_damaged_line_takes_only_the_steps_up_to_the_next_keyframe(tap, monkeypatch, report):
    monkeypatch.setattr(encoder, "KEYFRAME_LINES", 16)
    serve(tap, "guard")
    edit_lines(tap / "tap-rank0.jsonl", lambda lines: [line for line in lines if not line.startswith(b'{"step":2,')])
    result = report(tap)
    assert (result.code, result.faults, result.json["steps"]["count"]) == (3, [], 75)
    assert "no record of steps 2-16" in result.out


@pytest.mark.parametrize(
    "value", [None, -1, 2**40, "x", "9:0:64:", "16777217:1:0:", [1], ["1:9:0:", "1:0:0:"], [{}], {}]
)
def test_a_damaged_value_is_read_or_refused_by_its_line(tap, report, value):
    path = record(tap, [Ask("a", steps=2), Ask("b", start=2, steps=1)], output="journal") / "tap-rank0.jsonl"
    head, first, second = path.read_text().splitlines()
    fields = json.loads(second)
    keys = {*fields["journal"], "order", "finished", "tokens", "row", "num_sampled", "untaken", "found", "loaded"}
    damaged = [fields | {"journal": fields["journal"] | {key: value}} for key in sorted(keys)]
    for line in [*damaged, *(fields | {key: value} for key in ("digest", "journal", "time"))]:
        path.write_text("\n".join([head, first, json.dumps(line), ""]))
        result = report(tap)
        assert result.code != 2 or "line 3" in result.err, (line, result.err)
