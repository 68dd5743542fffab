import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tapreport.tap.format.codec import decode_step
from tapreport.tap.format.fingerprints import PACKED, pack
from tapreport.tap.kernels.whole_tensor import fingerprint
from tapreport.tap.noise.distance import Distances
from tapreport.tap.writer.fingerprints import PackedFingerprints

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int32, torch.int64, torch.uint8]


def distance(good, bad):
    return Distances.between(fingerprints(good).cells(), fingerprints(bad).cells(), None, np.False_).distance.item()


def fingerprints(rows, **options):
    """Through the stored form and back, as one checkpoint."""
    stored = PackedFingerprints(fingerprint(rows, **options).numpy().view(PACKED)).to_json()
    batch = {"reqs": ["r"], "counts": [len(rows)], "prefill": [True], "slots": [], "finished": [], "admitted": []}
    batch |= {name: [0] for name in ("host_computed", "device_computed", "seq_lens")}
    batch |= {name: list(range(len(rows))) for name in ("tokens", "positions", "rows")}
    line = {"step": 1, "time": 0, "weights": 0, "keys": pack(np.zeros(len(rows), np.uint64)), **batch, **stored}
    return decode_step(line, checkpoints=1).fingerprints


def splitmix(word, index):
    """docs/format.md, in plain integers."""
    x = (word + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_the_mixer_is_splitmix64():
    assert splitmix(0, 0) == 0xE220A8397B1DCDAF  # its first output from seed 0


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(DTYPES), st.binary(min_size=8, max_size=200), st.integers(0, 7))
def test_the_hash_is_as_specified_for_any_bits(dtype, data, shard):
    size = dtype.itemsize
    data = data[: len(data) // size * size]
    words = [int.from_bytes(data[i : i + size], "little") for i in range(0, len(data), size)]
    row = torch.frombuffer(bytearray(data), dtype=dtype)[None]
    expected = sum(splitmix(word, shard * len(words) + i) for i, word in enumerate(words)) % 2**64
    assert fingerprints(row, shard=shard).hashes[0, 0] == expected


def test_the_sketch_is_as_specified():
    row = torch.randn(1, 50, generator=torch.manual_seed(0))
    signs = np.array([[1 - 2 * (splitmix(0, i) >> j & 1) for j in range(16)] for i in range(50)])
    arrays = fingerprints(row)
    assert arrays.cells()["sums"][0, 0] == pytest.approx(row[0].numpy() @ signs, abs=2e-3)
    assert arrays.norms(0)[0] == pytest.approx(float(row.norm()))
    assert arrays.norms(0)[0] * arrays.sketches["peak"][0, 0] == pytest.approx(float(row.abs().max()), rel=1e-3)


def test_rows_that_fool_simpler_hashes_differ():
    rows = torch.tensor([[0, 0, 0], [5, 6, 7], [7, 6, 5], [6, 4, 8]], dtype=torch.int32)
    assert len({0, *fingerprints(rows).hashes[:, 0].tolist()}) == 5


def test_shards_add_up_to_the_whole():
    row = torch.randn(1, 256, generator=torch.manual_seed(1)).bfloat16()
    whole, parts = fingerprints(row), [fingerprints(part, shard=i) for i, part in enumerate(row.chunk(4, 1))]
    assert sum(int(part.hashes[0, 0]) for part in parts) % 2**64 == whole.hashes[0, 0]
    assert sum(part.cells()["sums"] for part in parts) == pytest.approx(whole.cells()["sums"], abs=0.01)


def test_strides_change_nothing_and_the_input_is_untouched():
    wide = torch.randn(9, 40, generator=torch.manual_seed(2))
    before, expected = wide.clone(), fingerprints(wide[:, 3:33].contiguous()).hashes
    assert (fingerprints(wide[:, 3:33]).hashes == expected).all()
    assert torch.equal(wide, before)


def test_non_finite_values_are_counted_and_masks_are_not():
    row = torch.tensor([[3.0, torch.nan, torch.inf, -torch.inf, 4.0]])
    assert fingerprints(row).nonfinite[0, 0] == 3
    assert fingerprints(row, masked=True).nonfinite[0, 0] == 2
    assert fingerprints(row).norms(0)[0] == pytest.approx(5)


@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e30])
@pytest.mark.parametrize("error", [0.002, 0.3])
def test_distance_estimates_the_relative_error(magnitude, error):
    row, noise = torch.randn(2, 1, 512, generator=torch.manual_seed(3)) * magnitude
    assert distance(row, row + error * noise) == pytest.approx(error, rel=0.5)


def test_only_identical_bits_are_at_distance_zero():
    row = torch.ones(1, 512)
    nudged = row.clone()
    nudged[0, 7] = torch.nextafter(row[0, 7], row[0, 7] + 1)
    assert distance(row, row.clone()) == 0
    assert 0 < distance(row, nudged) < 3e-4


def test_a_fingerprint_takes_64_bytes_at_most():
    stored = fingerprints(torch.full((30, 8), torch.nan)).to_json()
    assert sum(map(len, stored.values())) == 30 * 64
