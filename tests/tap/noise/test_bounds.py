import numpy as np
import pytest

from tapreport.tap.noise.bounds import Noise
from tests.toy import header


@pytest.mark.parametrize(
    ("distance", "first_divergent"),
    [
        ([0.003, 0.02, 0.12, 0.8, 1.48, 0.02, 0.01, 0.02, 0.01], None),  # as in a healthy row of SmolLM2
        ([0.003, 0.02, 0.04, 0.03, 1.48, 0.02, 0.01, 0.02, 0.01], 4),
        ([0.003, 0.02, 0.12, 0.7, 0.9, 0.6, 0.7, 0.5, 0.6], 3),
        ([0.003, 0.02, 0.05, 0.37, 3.13], None),  # as in a healthy row of GPT-2
        ([0.003, 0.02, 0.05, 0.04, 3.13], 4),
        ([0.003, 0.5, np.inf, 0.01], 2),
    ],
)
def test_a_gross_difference_is_a_fault_if_it_is_sudden_or_stays(distance, first_divergent):
    assert Noise.of(header(dtype="bfloat16")).first_divergent(np.array(distance), lockstep=False) == first_divergent
