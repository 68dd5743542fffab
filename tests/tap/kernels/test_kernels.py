"""The three kernels against each other. Without a GPU, Triton's runs in its interpreter.

`tapreport selftest` has the fixed cases, for every dtype. These are the random ones, and those with a known answer.
"""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tapreport.selftest import kernel_cases as cases
from tapreport.selftest.kernels import DTYPES, difference
from tapreport.tap.format.fingerprints import PACKED, UNITS_PER_NORM
from tapreport.tap.format.scores import SCORE_WORDS
from tapreport.tap.kernels import cpu, gpu, plain
from tapreport.tap.kernels.descs import TOKENS, WORDS, DescTable, TensorDesc, geometry_of_cache, geometry_of_matrix
from tapreport.tap.kernels.gpu.rows import PART, layout_of

DEVICES = {plain: "cpu", cpu: "cpu", gpu: "cuda" if torch.cuda.is_available() else "cpu"}
KERNELS = [pytest.param(cpu, id="numba"), pytest.param(gpu, id="triton", marks=pytest.mark.slow)]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True, scope="module")
def promised_alignments():
    """The interpreter takes a kernel's word that its addresses are aligned, and a GPU crashes if they are not."""
    if not gpu.IS_INTERPRETED:
        yield None
        return
    promises = []

    def checked(pointers, name, values):
        if name == "tt.divisibility":
            promises.append(values[-1])
            assert not (pointers.data[:, 0] % values[-1]).any()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("triton.runtime.interpreter.TensorHandle.set_attr", checked)
        yield promises


def differs(kernels, run, *arguments):
    return difference(cases.KernelCase("", partial(run, *arguments)), kernels, torch.device(DEVICES[kernels]))


@st.composite
def views(draw, dtype, shape):
    """A function from a device to a view of random bits or numbers: padded, stepped, and in any order of axes."""
    shape = [*shape, draw(st.sampled_from([1, 7, 8, 64, 536, 1100]))]
    is_plain = draw(st.booleans())  # which is aligned, or nearly so
    steps = [1 if is_plain else draw(st.integers(1, 2)) for _ in shape]
    order = list(range(len(shape))) if is_plain else draw(st.permutations(range(len(shape))))
    pad = draw(st.sampled_from([0, 0, 4, 8])) if is_plain else 1
    stored = [shape[axis] * steps[axis] + pad for axis in order]
    random = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    if draw(st.booleans()) and dtype != torch.bool:  # with NaNs, infinities and denormals among them
        data = torch.randint(256, (int(np.prod(stored)) * dtype.itemsize,), generator=random, dtype=torch.uint8)
    else:
        numbers = torch.randn(stored, generator=random) * 20
        data = numbers.masked_fill(numbers > 40, -torch.inf if dtype.is_floating_point else 0).to(dtype)
    words, cuts = data.view(WORDS[dtype.itemsize]).view(stored), tuple(slice(pad, None, step) for step in steps)
    return lambda device: words.to(device).permute(*np.argsort(order).tolist())[cuts].view(dtype)


@pytest.mark.parametrize("kernels", KERNELS)
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data(), st.sampled_from(DTYPES), st.sampled_from([0, 3, 4096, (1 << 21) - 8, 1 << 30]), st.booleans())
def test_a_tensor(kernels, data, dtype, first, masked):
    view, picks = data.draw(views(dtype, [2])), [0, *data.draw(st.lists(st.integers(-1, 3), max_size=1))]
    assert cases.fingerprint_rows(view, picks, first, masked, plain, torch.device("cpu"))["hashes"].values.any()
    assert not differs(kernels, cases.fingerprint_rows, view, picks, first, masked)


@pytest.mark.parametrize("kernels", KERNELS)
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.data(), st.sampled_from(DTYPES), st.lists(st.integers(-2, 7), min_size=4, max_size=4))
def test_some_cells_of_caches_with_slots_in_and_out_of_range(kernels, data, dtype, slots):
    view = data.draw(views(dtype, [2, *(data.draw(st.integers(1, 3)) for _ in range(3))]))
    cells = data.draw(st.lists(st.integers(0, 3), min_size=1, max_size=3, unique=True))
    assert not differs(kernels, cases.read_caches, view, [slots[:2], slots[2:]], cells)


@pytest.mark.slow
def test_a_wrong_promise_of_alignment_is_seen(promised_alignments, monkeypatch):
    if promised_alignments is None:
        pytest.skip("it would crash the GPU")
    rows = torch.ones(1, 72).bfloat16()
    promised_alignments.clear()
    assert not differs(gpu, cases.fingerprint_rows, lambda _: rows[:, 8:], [0], 0, False)
    assert 16 in promised_alignments
    monkeypatch.setattr(gpu.fingerprints, "layout_of", lambda *args: (layout_of(*args)[0], True))
    with pytest.raises(Exception, match="AssertionError"):
        differs(gpu, cases.fingerprint_rows, lambda _: rows[:, 4:68], [0], 0, False)


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 4096), st.integers(1, 8192))
def test_the_reciprocal_divides_exactly_wherever_it_is_used(outer, vectors):
    desc = TensorDesc(0, 1, 1, 0, 0, outer, 16 * vectors, 8 * vectors, 1)
    layout, is_aligned = layout_of(desc, torch.bfloat16)
    lasts = np.arange(1, outer + 1) * desc.inner - 8  # where the error is largest
    assert not is_aligned or (lasts * layout.reciprocal >> 32 == np.arange(outer)).all()
    assert is_aligned or desc.width * desc.inner >= 1 << 32 or desc.width > 1 << 21


@pytest.mark.parametrize("kernels", [*KERNELS, plain])
def test_a_cache_row_s_hash_and_sum_are_its_fingerprint_s(kernels):
    """The ledger stores the first, and compares it with the others."""
    numbers = torch.randn(2, 3, 2, 704, generator=torch.Generator().manual_seed(0)).bfloat16()
    numbers[1, 1, 1, 650] = torch.nan
    view = numbers.to(DEVICES[kernels])
    table = DescTable([view], [TensorDesc(*geometry_of_cache(view), first=16, hash_column=1)])
    sums, hashes = torch.ones(8, device=view.device), torch.ones(8, dtype=torch.int32, device=view.device)
    for launch, out in ((kernels.sum_cache, sums), (kernels.hash_cache, hashes)):
        launch(table, torch.tensor([2, -1, 4, 6], device=view.device), out.view(torch.uint8), 0, 2)
    whole = plain.fingerprint(numbers.flatten(0, 1).flatten(1), 16).numpy().view(PACKED)[:, 0]
    first = whole["sketch"]["sums"][2, 0] * whole["sketch"]["norm"][2] / UNITS_PER_NORM
    assert sums[1::2].tolist() == pytest.approx([first, 0, np.nan, 0], abs=0.01, nan_ok=True)
    assert hashes[1::2].tolist() == [whole["hash"].astype(np.int32)[2], 0, whole["hash"].astype(np.int32)[4], 0]


@pytest.mark.parametrize("kernels", [*KERNELS, plain])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_token_s_scores_are_those_of_a_softmax(kernels, dtype):
    padded = 3 * torch.randn(3, 9104, generator=torch.Generator().manual_seed(0)).to(dtype)
    padded[:, 7] = -torch.inf
    device, exact = DEVICES[kernels], padded[:, :9000].double()
    tokens, plan = torch.tensor([[8999, 9000], [7, 12]]), torch.tensor([[0, 0.5], [2, 1], [1, 1]])
    out = torch.empty(3, SCORE_WORDS, device=device)
    kernels.score_tokens(padded.to(device)[:, :9000], tokens.to(device), plan.to(device), out)
    token, logit, best, raw_sum, total, above, count = out.cpu().double().T
    better = exact[0] > exact[0, 8999] + 1e-3
    assert token.tolist() == [8999, 7, 9000]
    assert logit.tolist() == pytest.approx([float(exact[0, 8999]), -np.inf, np.nan], nan_ok=True)
    assert (best + raw_sum.log()).tolist() == pytest.approx(exact.logsumexp(1).tolist(), abs=1e-4)
    assert float(above[0] / total[0]) == pytest.approx(float((exact[0] / 0.5).softmax(0)[better].sum()), abs=1e-4)
    assert count[:2].tolist() == [better.sum(), 8999]


@pytest.mark.slow
@pytest.mark.parametrize("is_fused", [False, True])
def test_the_best_logits_are_found_wherever_they_lie(is_fused):
    """In one group, tied, all masked, and beside a NaN with either sign."""
    rows = torch.randn(5, 2056, generator=torch.Generator().manual_seed(0)).bfloat16() - 9
    rows[0, :8], rows[0, 1024:1032], rows[0, 2048:] = torch.arange(24.0).view(3, 8)
    rows[1], rows[2], rows[3, 2055], rows[3, 5], rows[4, 77] = 1, -torch.inf, torch.nan, torch.inf, torch.nan
    rows.view(torch.int16)[4, 77] = -1
    logits = rows.to(DEVICES[gpu])
    ids, values = (torch.zeros(5, 64, dtype=dtype, device=logits.device) for dtype in (torch.int64, torch.float32))
    if is_fused:
        outputs = cases.output_buffers(logits.device, list(range(5)), 5, 1, 0)
        gpu.fingerprint_logits(logits, TensorDesc(*geometry_of_matrix(logits)), outputs, 5, ids, values)
    else:
        gpu.top_logits(logits, ids, values)
    torch.testing.assert_close(values.cpu(), rows.float().topk(64).values, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(values.cpu(), rows.float().gather(1, ids.cpu()), rtol=0, atol=0, equal_nan=True)
    assert {len(set(own)) for own in ids.tolist()} == {64}


@pytest.mark.parametrize("kernels", KERNELS)
def test_the_parts_of_a_wide_row_may_differ_in_size_beyond_float32(kernels):
    row = torch.randn(1, PART + 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    row[0, PART:] *= 1e30
    assert not differs(kernels, cases.fingerprint_rows, row.to, [0], 0, False)


@pytest.mark.parametrize("kernels", [*KERNELS, plain])
def test_nothing_is_written_for_another_batch_or_past_the_room(kernels):
    tensor = torch.ones(4, 8, device=DEVICES[kernels])
    other, cramped = (cases.output_buffers(tensor.device, [0, 1], n, TOKENS, room) for n, room in ((5, 64), (4, 31)))
    for to in (other, cramped):
        kernels.fingerprint_tensor(tensor, TensorDesc(*geometry_of_matrix(tensor)), to, TOKENS, 2)
    assert (other.fingerprints.any(), cramped.fingerprints.any(), cramped.vectors.any()) == (False, True, False)
