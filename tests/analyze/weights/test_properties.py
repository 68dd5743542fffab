"""Each parser reads what the real writer wrote, and meets damage with a verdict or a refusal."""

import copy
import json
import math
import pickle
import random
import struct
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.weights.diff.renames import Renames
from tapreport.analyze.weights.files import Location
from tapreport.analyze.weights.findings import DamageError
from tapreport.analyze.weights.formats.discover import open_weights
from tapreport.analyze.weights.formats.pickles import unpickle
from tapreport.analyze.weights.process_group import ProcessGroup
from tapreport.analyze.weights.scan.journal import cell
from tapreport.analyze.weights.scan.run import scan
from tapreport.analyze.weights.verify.metrics import REPORTED, read_metrics
from tapreport.analyze.weights.verify.run import verify
from tapreport.analyze.weights.work import Workers
from tests.analyze.weights import made

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
ROUNDS = 200
ODD = [None, True, -1, 0, 1.5, 1 << 70, "", "x", "\0", [], [-1], [1 << 61, 1 << 61], [[]], {}, {"a": 1}, (), (0,) * 40]

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
keys = st.text() | st.integers() | st.tuples(st.text(), st.integers())
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner), max_leaves=12
)


@seeded
@given(values, st.integers(2, 5))
def test_pickles_of_plain_data_read_as_pickle_reads_them(value, protocol):
    data = pickle.dumps([value, value], protocol)
    assert unpickle(data + b"rest", "x") == ([value, value], len(data))


def test_pickles_that_would_exhaust_the_standard_reader():
    assert unpickle(b"\x80\x02K\x07r\xff\xff\xff\xff.", "x")[0] == 7  # a memo of 2**32 entries
    assert len(unpickle(b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "x")[0]) == 1  # a key nested past the C stack
    with pytest.raises(DamageError, match="cut short"):
        unpickle(b"\x80\x05\x96" + struct.pack("<Q", 1 << 50), "x")


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(len(data) or 1)
        data[at : at + rng.choice([1, 1, 1, 1, 0, 9])] = rng.choice([rng.randbytes(1), b"\xff", b"\0", b"9", b""])
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data)


def reshaped(value, rng):
    """Replaces one value, at any depth, with one of another shape."""
    holder = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
    if not isinstance(holder, dict | list) or not holder or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(ODD))
    key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    holder[key] = reshaped(holder[key], rng)
    return value


def outcome_of(path, csv=None):
    """Anything but InputError fails the test."""
    workers = Workers(ProcessGroup(), remote=False)
    try:
        weights = open_weights(str(path))
        verify(workers, weights, False, [], None)
        return scan(workers, weights, 100, csv).verdict.name
    except InputError:
        return "REFUSED"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "file"),
    [
        (made.safetensors, ""),
        (made.pt, ""),
        (made.legacy, ""),
        (made.distributed, ".metadata"),
        (made.distributed, "__0_0.distcp"),
        (made.sharded, "model.safetensors.index.json"),
    ],
)
def test_damaged_bytes(tmp_path, save, file):
    path, rng = save(tmp_path / "w", {"a": made.randn(2, 3), "b": made.randn(2), "c": made.randn()}), random.Random(0)
    data, outcomes = (path / file).read_bytes(), set()
    for _ in range(ROUNDS):
        (path / file).write_bytes(mutated(data, rng))
        outcomes.add(outcome_of(path))
    assert outcomes & {"FAULT", "REFUSED"}


@pytest.mark.slow
def test_damaged_pickles_within_a_sound_zip(tmp_path):
    with zipfile.ZipFile(made.pt(tmp_path / "w", {"a": {"b": made.randn(2, 3)}, "c": [made.randn(2)]})) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    rng, outcomes = random.Random(0), set()
    for _ in range(ROUNDS):
        with zipfile.ZipFile(tmp_path / "w.pt", "w") as archive:
            for name, data in members.items():
                archive.writestr(name, mutated(data, rng) if name.endswith(".pkl") else data)
        outcomes.add(outcome_of(tmp_path / "w.pt"))
    assert "FAULT" in outcomes


@pytest.mark.slow
def test_records_of_the_wrong_shape(tmp_path):
    tensors, rng = {"a": made.randn(4, 3), "b": made.randn(2), "c": made.randn()}, random.Random(0)
    single, folder = made.safetensors(tmp_path / "w", tensors), made.distributed(tmp_path / "dcp", tensors)
    data, metadata = single.read_bytes(), (folder / ".metadata").read_bytes()
    end, outcomes = 8 + struct.unpack_from("<Q", data)[0], set()
    for _ in range(ROUNDS):
        header = json.dumps(reshaped(json.loads(data[8:end]), rng)).encode()
        single.write_bytes(struct.pack("<Q", len(header)) + header + data[end:])
        try:
            (folder / ".metadata").write_bytes(pickle.dumps(reshaped(pickle.loads(metadata), rng)))
        except AttributeError:  # torch itself cannot write this one
            continue
        outcomes |= {outcome_of(single), outcome_of(folder)}
    assert "FAULT" in outcomes


@pytest.mark.slow
def test_a_damaged_csv_still_ends_with_one_row_for_each_tensor(tmp_path):
    path, out, rng = made.pt(tmp_path / "w", made.small_model()), tmp_path / "scan.csv", random.Random(0)
    outcome_of(path, out)
    header, rows = out.read_bytes().split(b"\n", 1)
    for _ in range(ROUNDS):
        out.write_bytes(header + b"\n" + mutated(rows + rows[:400], rng))
        assert outcome_of(path, out) != "REFUSED"
        assert sorted(line.split(b",")[0] for line in out.read_bytes().splitlines()[1:]) == sorted(
            line.split(b",")[0] for line in rows.splitlines()
        )


rows = st.fixed_dictionaries({"step": st.integers(0, 2)}, optional=dict.fromkeys(REPORTED[:3], st.floats()))
noise = st.text(st.characters(codec="utf-8", categories=["L", "N"]), min_size=1)


@seeded
@given(lines=st.lists(rows | noise | st.just("")), ending=st.sampled_from(["\n", "\r\n"]))
def test_metrics_merge_a_steps_rows_and_count_the_rest(tmp_path_factory, lines, ending):
    path, lines = tmp_path_factory.getbasetemp() / "property.jsonl", [*lines, {"step": 0}]
    path.write_bytes(ending.join(line if isinstance(line, str) else json.dumps(line) for line in lines).encode())
    metrics = read_metrics(Location.of(str(path)).file(), 1)
    merged = {
        key: value for line in lines if isinstance(line, dict) and line["step"] == 1 for key, value in line.items()
    }
    assert repr(metrics.values) == repr({key: merged.get(key) for key in REPORTED})
    assert metrics.skipped == sum(isinstance(line, str) and line != "" for line in lines)


def test_damaged_metrics(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "metrics.jsonl", 0
    row = {"step": 1, "loss/mean": math.pi, "optim/lr": 1e-5, "loss/nan_count": 0}
    for _ in range(ROUNDS):
        path.write_bytes(mutated(f"{json.dumps(row)}\n{json.dumps(reshaped(dict(row), rng))}\n".encode(), rng))
        try:
            assert read_metrics(Location.of(str(path)).file(), 1).findings()  # no row has optim/grad_norm
        except InputError:
            refused += 1
    assert 0 < refused < ROUNDS


@pytest.mark.filterwarnings("ignore::FutureWarning")  # of nested sets
@seeded
@given(st.text("ab.\\1()[]*g<>{}"), st.text("ab\\12g<>"))
def test_a_map_rule_works_or_is_refused_at_once(old, new):
    try:
        renames = Renames([f"{old}={new}"])
    except InputError:
        return
    assert isinstance(renames("ab.a1"), str)


@seeded
@given(st.text("=+-@' \t\r\n\\na"), st.text("=+-@' \t\r\n\\na"))
def test_cells_are_inert_and_distinct(one, other):
    assert cell(one).isprintable() and not cell(one).lstrip().startswith(("=", "+", "-", "@"))
    assert (cell(one) == cell(other)) == (one == other)
