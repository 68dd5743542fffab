"""The kernels take raw addresses and launch on the current device, so that must be the one with the buffers."""

import atexit
from contextlib import contextmanager

import pytest
import torch

from tapreport.hooks.reference import record
from tapreport.hooks.reference.device import device_of
from tapreport.tap.kernels import cpu
from tapreport.tap.recorder import Recorder
from tests.hooks.reference.test_record import LINES, build, one_by_one

pytestmark = pytest.mark.slow


@pytest.fixture
def calls(monkeypatch):
    """Gives the CPU a current device, as `torch.cuda` has. It lists each call with the device that was current."""
    current, made = ["another"], []

    @contextmanager
    def device(chosen):
        current.append(str(chosen))
        yield
        current.pop()

    def spy(owner, name):
        def noted(*args, **kwargs):
            made.append((name, current[-1]))
            return original(*args, **kwargs)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, noted)

    monkeypatch.setattr(torch.cpu, "device", device, raising=False)
    for name in ("fingerprint_tensor", "score_tokens"):
        spy(cpu, name)
    for name in ("__init__", "close"):
        spy(Recorder, name)
    spy(torch.nn.Embedding, "forward")
    return made


EXPECTED = {(name, "cpu") for name in ("__init__", "fingerprint_tensor", "score_tokens", "close")}


def test_only_the_recorder_runs_on_its_device(calls, tap):
    one_by_one(build(), tap)
    assert set(calls) == EXPECTED | {("forward", "another")}


def test_so_does_the_close_at_exit(calls, tap, monkeypatch):
    model, at_exit = build(), []
    monkeypatch.setattr(atexit, "register", at_exit.append)
    with record(model, tap), torch.no_grad():
        model(torch.tensor(LINES[:1]))
        at_exit[-1]()
        assert calls[-1] == ("close", "cpu")


def test_a_model_that_is_spread_over_devices(tmp_path, report):
    """The first weights are offloaded, and so claim to be on `meta`."""
    import accelerate

    places = {"model.embed_tokens": "disk", "model.layers.0": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    places |= {"lm_head": "cpu", **{f"model.layers.{n}": "cpu" for n in (1, 2, 3)}}
    spread = accelerate.dispatch_model(build(), places, main_device="cpu", offload_dir=tmp_path / "offload")
    assert (next(spread.parameters()).is_meta, device_of(spread)) == (True, torch.device("cpu"))
    result = report("diff", one_by_one(build(), tmp_path / "whole"), one_by_one(spread, tmp_path / "spread"))
    assert (result.code, result.rows["rows"]) == (0, sum(map(len, LINES)))
    assert "all bit-identical" in result.out
