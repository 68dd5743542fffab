import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tapreport.tap.capture import weights as scales
from tapreport.tap.capture.weights import NamedTensor, PendingWeights
from tapreport.tap.format.weights import with_totals

CPU = torch.device("cpu")


def fingerprint_weights(tensor, **flags):
    pending = PendingWeights([NamedTensor("w", tensor, **flags)], CPU)
    return with_totals(pending.described, pending.totals.numpy())[0]


@pytest.mark.parametrize("shape", [(), (1,), (7,), (5, 1), (33, 17), (3, 4, 5), (2, 3, 1, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int32, torch.bool])
def test_every_element_counts_whatever_the_strides_and_chunks(monkeypatch, shape, dtype):
    values = torch.randn(shape, generator=torch.manual_seed(0)) * 9
    tensor = values.to(dtype)
    whole = fingerprint_weights(tensor)
    if dtype.is_floating_point:
        assert whole.norm == pytest.approx(float(tensor.double().norm()), rel=1e-5)
    monkeypatch.setattr(scales, "_CHUNK_ROWS", 2)
    backwards = list(reversed(range(len(shape))))
    assert fingerprint_weights(tensor.permute(backwards).contiguous().permute(backwards)).hash == whole.hash
    tensor.view(-1).view(torch.uint8)[-1] ^= 1
    assert fingerprint_weights(tensor).hash != whole.hash


def test_the_order_of_rows_counts():
    tensor = torch.randn(4, 8)
    assert fingerprint_weights(tensor).hash != fingerprint_weights(tensor[[0, 2, 1, 3]]).hash


def test_minus_infinity_is_a_mask_only_in_buffers_and_vectors():
    tensor = torch.tensor([[1.0, -torch.inf, torch.nan, torch.inf]])
    assert [
        fingerprint_weights(tensor).nonfinite,
        fingerprint_weights(tensor, buffer=True).nonfinite,
        fingerprint_weights(tensor[0]).nonfinite,
    ] == [3, 2, 2]


def test_odd_tensors():
    items = [NamedTensor("empty", torch.ones(0, 4)), NamedTensor("complex", torch.ones(4, dtype=torch.complex64))]
    pending = PendingWeights([*items, NamedTensor("meta", torch.ones(2, device="meta"))], CPU)
    weights = with_totals(pending.described, pending.totals.numpy())
    assert ([weight.norm for weight in weights], pending.unread) == ([0, 2], ["meta"])


def test_nothing_is_read_back_and_no_temporary_outgrows_a_chunk(monkeypatch):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            tags.update(op.tags)
            if isinstance(result, torch.Tensor) and not op.is_view:
                sizes.append(result.numel())
            return result

    tags, sizes, tensor = set(), [], torch.randn(4, 512, 256).transpose(1, 2)
    monkeypatch.setattr(scales, "_CHUNK_ELEMENTS", 1 << 14)
    with Watch():
        PendingWeights([NamedTensor("w", tensor)], CPU)
    assert not tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert max(sizes) == 1 << 14
