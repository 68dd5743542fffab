"""Weights whose dtype is not what they hold, in the shapes that vLLM gives them."""

import pytest
import torch

from tapreport.tap.capture import weights
from tapreport.tap.recorder import NamedTensor
from tests.toy import Toy

E4M3 = torch.float8_e4m3fn


def of_bytes(byte, width, dtype=torch.uint8):
    return torch.full((2, 8, width), byte, dtype=torch.uint8).view(dtype)


def recorded(tap, values, scales):
    toy = Toy(tap)
    toy.recorder.record_weights([NamedTensor("w2_weight", values), NamedTensor("w2_weight_scale", scales)], ["load"], 0)
    toy.run()
    return tap


HEALTHY = {
    "MXFP4 with scales of 1": (of_bytes(0x7F, 32), of_bytes(127, 2, E4M3)),
    "MXFP8 with scales of 1": (of_bytes(0x38, 64, E4M3), of_bytes(127, 2, E4M3)),
    "NVFP4 values seen as fp8": (of_bytes(0x7F, 32, E4M3), of_bytes(0x38, 4, E4M3)),
    "fnuz, whose largest value is 0x7F": (of_bytes(0x7F, 64, torch.float8_e4m3fnuz), torch.ones(2)),
}
DAMAGED = {
    "an fp8 weight": ("w2_weight", of_bytes(0x7F, 64, E4M3), torch.ones(2)),
    "an MXFP8 weight": ("w2_weight", of_bytes(0x7F, 64, E4M3), of_bytes(127, 2, E4M3)),
    "a fnuz weight": ("w2_weight", of_bytes(0x80, 64, torch.float8_e4m3fnuz), torch.ones(2)),
    "a float32 scale": ("w2_weight_scale", of_bytes(0x38, 64, E4M3), torch.tensor([1, torch.nan])),
    "an NVFP4 scale": ("w2_weight_scale", of_bytes(0x11, 32), of_bytes(0x7F, 4, E4M3)),
    "an MXFP4 scale": ("w2_weight_scale", of_bytes(0x11, 32), of_bytes(255, 2, E4M3)),
    "a scale that is declared E8M0": ("w2_weight_scale", of_bytes(0x11, 32), of_bytes(255, 2, torch.float8_e8m0fnu)),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_bytes_are_not_nan(tap, report, case):
    result = report(recorded(tap, *HEALTHY[case]))
    assert (result.code, result.findings, result.rows["weights"]) == (0, [], 2)
    assert "another dtype" not in result.unchecked


@pytest.mark.parametrize("case", DAMAGED)
def test_a_real_nan_is_a_fault(tap, report, case):
    name, *tensors = DAMAGED[case]
    result = report(recorded(tap, *tensors))
    assert (result.code, result.kinds) == (1, ["weights_nonfinite"])
    assert result.findings[0]["message"].endswith(f" {name}.")


def test_an_older_tap_says_that_it_cannot_tell(tap, report, monkeypatch):
    monkeypatch.setattr(weights, "true_dtypes", lambda described: {})
    result = report(recorded(tap, *HEALTHY["MXFP4 with scales of 1"]))
    assert (result.code, "w2_weight_scale: recorded under another dtype" in result.unchecked) == (0, True)
