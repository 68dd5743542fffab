"""The first finding of one recording names each planted request, and its layer. GALLERY_SEED draws other places."""

import os

import pytest

from fixtures import gallery

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("name", gallery.NAMES)
def test_the_first_finding_is_the_planted_fault(engines, tap, report, name):
    case = gallery.draw(name, int(os.getenv("GALLERY_SEED", "0")))
    served = case.record(engines, tap)
    assert served.error is None, served.log[-6000:]
    result = report(tap)
    assert result.code == 1
    assert case.misses(result.findings[0]) == {}, result.findings[0]["message"]
    involved = [case.fault.req, case.fault.other or "twin"]
    if case.fault.kind != "wrapped_slot":  # which lands in a bystander's block
        assert all(any(name in fault["req"] for name in involved) for fault in result.faults)
