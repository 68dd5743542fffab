import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tapreport.tap.capture.ring import D2HRing


@settings(derandomize=True, deadline=None)
@given(st.lists(st.one_of(st.none(), st.integers(1, 60)), max_size=60))
def test_a_slice_is_never_overwritten_before_it_is_released(moves):
    ring, waiting = D2HRing(torch.device("cpu"), step_bytes=256, ring_bytes=512), []
    for number, size in enumerate(moves):
        if size is not None:
            ring.clear()
            slot, tensor = ring.claim((size,), torch.int32)
            tensor.fill_(number)
            if ring_slice := ring.send():
                waiting.append((ring_slice, slot, [number] * size))
            else:
                assert waiting, "an empty ring must have room"
        elif waiting:
            ring.release(waiting.pop(0)[0].end)
        assert all(slot.array(part.within(ring.host.bytes)).tolist() == sent for part, slot, sent in waiting)


def test_a_full_device_buffer_refuses():
    assert D2HRing(torch.device("cpu"), 64, 128).reserve((17,), torch.float32) is None
