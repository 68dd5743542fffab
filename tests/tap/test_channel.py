import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tapreport.tap.channel import Channel


@settings(derandomize=True, deadline=None)
@given(st.lists(st.one_of(st.none(), st.integers(1, 60)), max_size=60))
def test_a_parcel_is_never_overwritten_before_it_is_released(moves):
    channel, waiting = Channel(torch.device("cpu"), step_bytes=256, ring_bytes=512), []
    for number, size in enumerate(moves):
        if size is not None:
            channel.clear()
            channel.claim("x", (size,), torch.int32).fill_(number)
            if parcel := channel.send():
                waiting.append((parcel, [number] * size))
            else:
                assert waiting, "an empty ring must have room"
        elif waiting:
            waiting.pop(0)[0].released = True
        assert all(parcel.arrays()["x"].tolist() == sent for parcel, sent in waiting)


def test_a_full_device_buffer_refuses():
    assert Channel(torch.device("cpu"), 64, 128).reserve("x", (17,), torch.float32) is None
