"""Seeded property tests of the tap readers. A failure prints the example that caused it."""

import gzip
import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tapreport.analyze import glm53
from tapreport.analyze.glm53.record import is_replicated
from tapreport.analyze.reader import seek
from tapreport.analyze.reader.lines import parse_line
from tapreport.analyze.reader.runs import open_tap
from tapreport.analyze.reader.stream import RankStream
from tapreport.tap.format.step_range import StepRange
from tests import glm53 as glm53_taps
from tests.toy import TWINS, record, scale

pytestmark = pytest.mark.slow

EXAMPLES = int(os.getenv("FUZZ_EXAMPLES", 100))
seeded = settings(
    max_examples=EXAMPLES, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
DELETE = object()
DEEP = json.loads("[" * 300 + "]" * 300)
NUMBERS = [0, -1, 1, 7, 2**31, 2**63 - 1, -(2**63), 2**64 - 1, 10**30, 1.5, 1e308, float("nan"), float("inf")]
ODD = [DELETE, None, True, *NUMBERS, "", "x", "7", "\ud800", "\0", [], [[]], [None], ["x"], [1], {}, {"a": 1}, DEEP]


@pytest.fixture(scope="module", params=["own", "glm53"])
def sample(request, tmp_path_factory):
    """Two ranks' files, with a fault so that the code that explains one runs too."""
    folder = tmp_path_factory.mktemp("sample")
    if request.param == "own":
        record(folder, TWINS, scale(3, 4, "two", "L1.kv"), scale(np.nan, 6, "other", "L2.kv"), ranks=2, vectors="off")
        event = {"kind": "kv_changed", "req": "one", "pos": 1, "since": 1, "checkpoints": ["L0.kv"], "slot": 1}
        with (folder / "tap-rank0.jsonl").open("a") as file:
            print(json.dumps({"audit": {"audited": 1}, "events": [event], "step": 8}), file=file)
            print(json.dumps({"err": "full", "lost": "a dump", "step": 4, "last_step": 4}), file=file)
    else:
        split = {"a": "cmpl-a", "b": "cmpl-b", "pos": 24, "first_diff": "L0.mlp.out0", "diffs": ["L0.mlp.out0"]}
        event = [{"cp": "L0.kda.rec_before", "req": "cmpl-c", "layer": 0, "pos": 3, "planned": 1, "valid": 2}]
        glm53_taps.write(folder, ("pairs", 0), split, on=(0,), ranks=(0, 1))
        events = dict.fromkeys(("plan_mismatch", "state_changed", "kv_changed"), event)
        with (folder / "tap-rank0.jsonl").open("a") as file:
            print(json.dumps(glm53_taps.healthy(7, 0) | events | {"host_dev_mismatch": ["cmpl-a"]}), file=file)
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def lay_out(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def survives(cli, tap, *flags):
    result = cli(tap, "--json", "--all-pairs", "--html", tap / "page.html", *flags)
    text = cli(tap, *flags)
    assert "Traceback" not in result.err + text.err, result.err + text.err
    assert text.code == result.code
    assert result.code != 2 or "tap-rank" in result.json["error"]
    return result


def places(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 2)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@seeded
@given(st.randoms(use_true_random=True))
def test_no_value_in_any_field_causes_a_traceback(sample, tap, cli, random):
    files, number, choice, odd = dict(sample), random.random(), random.random(), random.choice(ODD)
    separators = (", ", ": ") if b'"header": ' in sample["tap-rank0.jsonl"] else (",", ":")
    for name in list(files)[: random.randint(1, 2)]:
        lines = files[name].splitlines(keepends=True)
        at = int(number * len(lines))
        spots = list(places(line := json.loads(lines[at])))
        holder, key = spots[int(choice * len(spots))]
        if odd is DELETE:
            del holder[key]
        else:
            holder[key] = odd
        lines[at] = json.dumps(line, separators=separators).encode() + b"\n"
        files[name] = b"".join(lines)
    survives(cli, lay_out(tap, files))


@settings(seeded, max_examples=EXAMPLES // 2)
@given(st.floats(0, 1), st.integers(0, 300), st.binary(max_size=20), st.booleans())
def test_no_damage_to_the_bytes_causes_a_traceback(sample, tap, cli, where, lost, added, packed):
    content = gzip.compress(sample["tap-rank0.jsonl"], mtime=0) if packed else sample["tap-rank0.jsonl"]
    at = int(where * len(content))
    survives(cli, lay_out(tap, sample | {"tap-rank0.jsonl": content[:at] + added + content[at + lost :]}))


@settings(seeded, max_examples=EXAMPLES // 4)
@given(st.floats(0, 1))
def test_a_file_cut_anywhere_gives_the_report_of_its_whole_lines(sample, tap, report, where):
    header, _, rest = sample["tap-rank1.jsonl"].partition(b"\n")
    cut = header + b"\n" + rest[: int(where * (len(rest) - 2))]
    whole = cut if parse_line(cut.splitlines()[-1]) else cut[: cut.rindex(b"\n") + 1]
    expected = report(lay_out(tap, sample | {"tap-rank1.jsonl": whole})).json
    found = report(lay_out(tap, sample | {"tap-rank1.jsonl": cut})).json
    counted = [f for f in found["findings"] if (f["kind"], f["evidence"]) == ("unfinished_line", {"lines": 1})]
    assert found | {"findings": [f for f in found["findings"] if f not in counted]} == expected
    assert len(counted) == (cut != whole)


LOGS = [b"INFO 12-25 ready", b"[rank0]: warning", b'{"level": "info"}', b"{'loss': 1}", b"\xff\xfe!", b"[[1]]", b"7"]


@settings(seeded, max_examples=EXAMPLES // 4)
@given(st.lists(st.tuples(st.integers(1, 12), st.sampled_from([b"", b" \t", *LOGS])), max_size=6), st.randoms())
def test_a_messy_copy_gives_the_same_findings_and_counts_its_log_lines(sample, tap, report, extras, random):
    def unrelated(result):
        return [finding for finding in result.findings if finding["kind"] != "skipped_lines"]

    def skipped(result):
        return sum(f["evidence"]["lines"] for f in result.findings if f["kind"] == "skipped_lines")

    clean = report(lay_out(tap, sample))
    lines = sample["tap-rank0.jsonl"].splitlines()
    for at, extra in extras:
        lines.insert(at, extra)
    content = random.choice([b"", b"\xef\xbb\xbf"]) + b"".join(line + random.choice([b"\n", b"\r\n"]) for line in lines)
    messy = report(lay_out(tap, sample | {"tap-rank0.jsonl": random.choice([bytes, gzip.compress])(content)}))
    assert (messy.code, unrelated(messy), messy.rows) == (clean.code, unrelated(clean), clean.rows)
    assert skipped(messy) - skipped(clean) == sum(extra in LOGS for _, extra in extras)


def test_skimming_gives_what_parsing_gives(tap):
    segments = open_tap(record(tap, TWINS, scale(np.nan, 6, "other", "L2.kv"), vectors="off")).choose(None).segments[0]
    parsed, skimmed = (list(RankStream(segments, StepRange(), print, skim=s)) for s in (False, True))
    assert [isinstance(step.fingerprints.packed_sketches, str) for step, _ in skimmed].count(False) == 7
    for (a, place), (b, same_place) in zip(parsed, skimmed, strict=True):
        assert (a.encode(), place) == (b.encode(), same_place)
        for row in range(len(a.rows)):
            assert np.array_equal(b.fingerprints.norms(row), a.fingerprints.sketches["norm"][row])


GLM53 = glm53.Glm53Format()
NAMES = st.sampled_from(["L0.mlp.in0", "L0.kda.out", "L1.mla.kvc", "L1.mla.q", "é"]) | st.text('ab"\\}{,', max_size=3)


@seeded
@given(st.dictionaries(NAMES, st.lists(st.integers(-(2**63), 2**63 - 1), max_size=2) | st.none() | NAMES, max_size=5))
def test_skimming_glm53_keeps_every_name_and_every_replicated_hash(table):
    line = {"step": 1, "err": ['"cps": {'], "cps": table, "ints": {"a": [1]}}
    skimmed = GLM53.skim(json.dumps(line).encode())
    assert (list(skimmed["cps"]), skimmed | {"cps": table}) == (list(table), line)
    assert all(skimmed["cps"][name] == table[name] for name in filter(is_replicated, table))


@settings(seeded, max_examples=EXAMPLES // 2)
@given(st.lists(st.tuples(st.integers(1, 400), st.sampled_from([0, 300, 1000])), min_size=1, max_size=4), st.randoms())
def test_jumps_find_every_restart_and_seeking_finds_every_step(tmp_path, monkeypatch, runs, random):
    monkeypatch.setattr(seek, "_SHORTEST_JUMP", 256)
    path = tmp_path / "tap-rank0.jsonl"
    with path.open("w") as file:
        for number, (steps, size) in enumerate(runs):
            print(json.dumps({"header": True, "pid": number}), file=file)
            for step in range(1, steps + 1):
                print(json.dumps({"step": step, "t": number, "rows": [], "pad": "x" * (200 + size)}), file=file)
    found = open_tap(path, [GLM53]).runs
    assert found == open_tap(path, [GLM53], thorough=True).runs
    assert len(found) == len(runs)
    for number, (run, (steps, _)) in enumerate(zip(found, runs, strict=True)):
        first = random.randint(1, steps)
        read = RankStream(run.segments[0], StepRange(first, first + 5), print)
        assert [(s.step, s.time) for s, _ in read] == [(n, number) for n in range(first, min(first + 5, steps) + 1)]
