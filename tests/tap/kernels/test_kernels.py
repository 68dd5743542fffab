"""The three kernels against each other. Without a GPU, Triton's runs in its interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tapreport.tap.format.fingerprints import RAW
from tapreport.tap.format.scores import SCORE_WORDS
from tapreport.tap.kernels import cpu, gpu, plain
from tapreport.tap.kernels.descs import (
    STATES,
    TOKENS,
    WORDS,
    DescTable,
    OutputBuffers,
    TensorDesc,
    geometry_of_cache,
    geometry_of_rows,
)

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES = [*FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DEVICES = {plain: "cpu", cpu: "cpu", gpu: "cuda" if torch.cuda.is_available() else "cpu"}
KERNELS = [pytest.param(cpu, id="numba"), pytest.param(gpu, id="triton", marks=pytest.mark.slow)]
COLUMNS = 3


@st.composite
def views(draw, dtype, axes):
    """A function from a device to a view of random bits or numbers: padded, stepped, and in any order of axes."""
    shape = [draw(st.integers(1, 3)) for _ in range(axes - 1)] + [draw(st.sampled_from([1, 7, 64, 530, 1100]))]
    steps, row_map = [draw(st.integers(1, 2)) for _ in shape], draw(st.permutations(range(axes)))
    stored = [shape[axis] * steps[axis] + 1 for axis in row_map]
    random = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    if draw(st.booleans()):  # with NaNs, infinities and denormals among them
        data = torch.randint(256, (int(np.prod(stored)) * dtype.itemsize,), generator=random, dtype=torch.uint8)
    else:
        numbers = torch.randn(stored, generator=random) * 20
        data = numbers.masked_fill(numbers > 40, -torch.inf if dtype.is_floating_point else 0).to(dtype)
    words, cuts = data.view(WORDS[dtype.itemsize]).view(stored), tuple(slice(1, None, step) for step in steps)
    return lambda device: words.to(device).permute(*np.argsort(row_map).tolist())[cuts].view(dtype)


def outputs(device, picks, expected, row_kind=TOKENS, room=1 << 18):
    """An order that takes `picks`, and holds the vector of every other one."""
    entries = [[-1, -1, -1, -1 if i % 2 else i // 2] for i in range(len(picks))]
    head = [0, 0, 0, (len(picks) + 1) // 2]
    head[row_kind] = expected
    for entry, pick in zip(entries, picks, strict=True):
        entry[row_kind] = pick
    row_map = torch.tensor([head, [len(picks), 0, 0, 0], *entries, [0, 0, 0, 0]], device=device)  # the last is stale
    fingerprints, vectors = (
        torch.zeros(size, dtype=torch.uint8, device=device) for size in (8 * COLUMNS * RAW.itemsize, room)
    )
    return OutputBuffers(row_map, fingerprints, COLUMNS, vectors)


def assert_same(arrays, expected):
    assert torch.equal(arrays.vectors.cpu(), expected.vectors)
    arrays, expected = (to.fingerprints.cpu().numpy().view(RAW) for to in (arrays, expected))
    for field in ("hash", "nonfinite", "peak"):
        assert arrays[field].tolist() == expected[field].tolist()
    for field in ("norm", "sums"):
        assert arrays[field] == pytest.approx(expected[field], abs=2e-3)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.data(), st.sampled_from([2, 3]), st.integers(0, 1 << 20), st.booleans())
def test_a_tensor(kernels, dtype, data, axes, first, masked):
    view, results = data.draw(views(dtype, axes)), []
    picks = [0, *data.draw(st.lists(st.integers(-1, 3), max_size=2))]
    for kernel in (kernels, plain):
        tensor = view(DEVICES[kernel])
        to = outputs(tensor.device, [min(pick, len(tensor) - 1) for pick in picks], len(tensor))
        kernel.fingerprint_tensor(
            tensor, TensorDesc(*geometry_of_rows(tensor), first, int(masked), 1, 32), to, TOKENS, 4
        )
        results.append(to)
    assert results[1].fingerprints.any()
    assert_same(*results)


@pytest.mark.parametrize("kernels", KERNELS)
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.data(), st.sampled_from(DTYPES), st.lists(st.integers(-2, 10), min_size=1, max_size=3))
def test_a_table_of_caches_with_slots_in_and_out_of_range(kernels, data, dtype, slots):
    layers, results = [data.draw(views(dtype, 4)) for _ in range(2)], []
    for kernel in (kernels, plain):
        device = DEVICES[kernel]
        tensors, index = [layer(device) for layer in layers], torch.tensor(slots, device=device)
        descs = [
            TensorDesc(*geometry_of_cache(view), 5 * i, 0, 2 * i, 32768 * i, 1 - i) for i, view in enumerate(tensors)
        ]
        to, hashes = (
            outputs(device, list(range(len(slots))), 0, STATES),
            torch.ones(64, dtype=torch.uint8, device=device),
        )
        kernel.fingerprint_cache(DescTable(tensors, descs), index, to, STATES, len(slots))
        kernel.hash_cache(DescTable(tensors, descs), index, hashes, 16, 2)
        results.append((to, hashes.cpu()))
    (arrays, got_hashes), (expected, expected_hashes) = results
    assert_same(arrays, expected)
    assert torch.equal(got_hashes, expected_hashes)
    whole = expected.fingerprints.numpy().view(RAW)["hash"].reshape(-1, COLUMNS)[: len(slots), [2, 0]]
    assert got_hashes[16:].view(torch.uint32)[: whole.size].tolist() == (whole.ravel() % 2**32).tolist()


@pytest.mark.parametrize("kernels", [*KERNELS, plain])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_a_cache_row_s_sum_is_its_sketch_s_first_unless_it_is_not_finite(kernels, dtype):
    numbers = torch.randn(2, 3, 2, 700, generator=torch.Generator().manual_seed(0))
    numbers[1, 1, 1, 650] = torch.nan
    view, out = numbers.to(dtype).to(DEVICES[kernels]), torch.ones(8, device=DEVICES[kernels])
    table = DescTable([view], [TensorDesc(*geometry_of_cache(view), first=9, hash_column=1)])
    kernels.sum_cache(table, torch.tensor([2, -1, 4, 6], device=view.device), out.view(torch.uint8), 0, 2)
    whole = plain.fingerprint(view[0, 2].reshape(1, -1).cpu(), 9).numpy().view(RAW)[0, 0]
    assert out[1::2].tolist() == pytest.approx([whole["sums"][0] * whole["peak"], 0, np.nan, 0], 1e-4, nan_ok=True)


@pytest.mark.parametrize("kernels", [*KERNELS, plain])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_token_s_scores_are_those_of_a_softmax(kernels, dtype):
    padded = 3 * torch.randn(3, 5100, generator=torch.Generator().manual_seed(0)).to(dtype)
    padded[:, 7] = -torch.inf
    device, exact = DEVICES[kernels], padded[:, :5000].double()
    tokens, plan = torch.tensor([[4999, 5000], [7, 12]]), torch.tensor([[0, 0.5], [2, 1], [1, 1]])
    out = torch.empty(3, SCORE_WORDS, device=device)
    kernels.score_tokens(padded.to(device)[:, :5000], tokens.to(device), plan.to(device), out)
    token, logit, best, raw_sum, total, above, count = out.cpu().double().T
    better = exact[0] > exact[0, 4999] + 1e-3
    assert token.tolist() == [4999, 7, 5000]
    assert logit.tolist() == pytest.approx([float(exact[0, 4999]), -np.inf, np.nan], nan_ok=True)
    assert (best + raw_sum.log()).tolist() == pytest.approx(exact.logsumexp(1).tolist(), abs=1e-4)
    assert float(above[0] / total[0]) == pytest.approx(float((exact[0] / 0.5).softmax(0)[better].sum()), abs=1e-4)
    assert count[:2].tolist() == [better.sum(), 4999]


@pytest.mark.parametrize("kernels", [*KERNELS, plain])
def test_nothing_is_written_for_another_batch_or_past_the_room(kernels):
    tensor = torch.ones(4, 8, device=DEVICES[kernels])
    other, cramped = outputs(tensor.device, [0, 1], 5), outputs(tensor.device, [0, 1], 4, room=31)
    for to in (other, cramped):
        kernels.fingerprint_tensor(tensor, TensorDesc(*geometry_of_rows(tensor)), to, TOKENS, 2)
    assert (other.fingerprints.any(), cramped.fingerprints.any(), cramped.vectors.any()) == (False, True, False)


@pytest.mark.slow
def test_the_triton_kernels_compile_for_sm_90(tmp_path):
    code = """
import torch, triton
from triton.backends.compiler import GPUTarget
from tapreport.tap.kernels import gpu
every = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int32]
others = gpu.fingerprint_many, gpu.hash_many, gpu.sum_many, gpu.score_rows
for kernel, dtypes in ((gpu.fingerprint_one, every), *((each, every[:1]) for each in others)):
    for dtype in dtypes:
        constants = {name: value for name, value in gpu.constants(dtype).items() if name in kernel.arg_names}
        signature = {p.name: "constexpr" if p.is_constexpr else p.annotation for p in kernel.params}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": gpu.WARPS})
        print(built.asm["cubin"][:4] == b"\\x7fELF" and ".target sm_90" in built.asm["ptx"])
"""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split() == ["True"] * 9
