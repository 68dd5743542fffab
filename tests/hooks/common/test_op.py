"""A forward pass is captured once, outside any step, and replayed on new inputs with its hooks gone.

The CUDA cases are skipped without a GPU. `launches` does on a CPU what a CUDA graph does: it repeats each op and each
kernel launch with the arguments and addresses that it had.
"""

import json
import logging
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from tapreport.hooks.common import op
from tapreport.tap.format.codec import decode_step
from tapreport.tap.format.fingerprints import PACKED
from tapreport.tap.format.records import Checkpoint, NewRequest
from tapreport.tap.kernels import cpu, plain
from tapreport.tap.recorder import Limits, Recorder
from tapreport.tap.settings import Settings
from tests.toy import header

PADDED, WIDTH = 8, 48
NAMES = ["L0.resid", "L1.resid", "sometimes"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def traced(model, x, monkeypatch):
    graph = make_fx(model)(x)
    return lambda: graph(x)


def launches(model, x, monkeypatch):
    tape, launch = [], cpu.fingerprint_tensor

    class Tape(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if result is not None and not function.is_view:
                tape.append(lambda: result.copy_(function(*args, **kwargs or {})))
            return result

    monkeypatch.setattr(cpu, "fingerprint_tensor", lambda *args: tape.append(lambda: launch(*args)))
    with Tape():
        model(x)
    monkeypatch.undo()
    op.direct_to(None)  # so not even the op's own Python can help
    return lambda: [action() for action in tape]


def cuda_graph(function, x):
    function(x)  # as vLLM does, so that kernels are compiled before the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(x)
    return graph, result


def full_graph(model, x, monkeypatch):
    graph, _ = cuda_graph(model, x)
    op.direct_to(None)
    return graph.replay


def compiled_graph(model, x, monkeypatch):
    return full_graph(torch.compile(model, fullgraph=True), x, monkeypatch)


def piecewise_graphs(model, x, monkeypatch):
    first, between = cuda_graph(model[0], x)
    second, _ = cuda_graph(model[1], between)
    return lambda: (first.replay(), second.replay())


@contextmanager
def no_waiting(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "capture",
    [traced, launches, *(pytest.param(way, marks=needs_gpu) for way in (full_graph, compiled_graph, piecewise_graphs))],
)
@torch.no_grad()
def test_a_replay_records_each_step_s_own_rows(capture, tap, monkeypatch):
    device = torch.device("cpu") if capture in (traced, launches) else torch.device("cuda", 0)
    head = header(checkpoints=[Checkpoint(name) for name in NAMES])
    recorder = Recorder(Settings(folder=tap, rows=2), head, Limits(4, PADDED), device, logging.getLogger("replay"))
    op.prepare(device)
    op.direct_to(recorder)
    model = nn.Sequential(nn.ReLU(), nn.Hardtanh(0, 0.5))  # exact on any device, fused or not
    hooks = [
        layer.register_forward_hook(op.guarded("it", lambda _, args, output, name=name: op.take(name, output)))
        for layer, name in zip(model, NAMES, strict=False)
    ]
    x = torch.zeros(PADDED, WIDTH, device=device)
    recorder.warm_up({x.dtype})
    replay = capture(model, x, monkeypatch)
    for hook in hooks:
        hook.remove()

    path, inputs = recorder.arm(head), []
    for number, counts in enumerate(map(np.array, ([5, 3], [1], [1, 4, 1]))):
        inputs.append(torch.randn(PADDED, WIDTH, generator=torch.manual_seed(number)))
        x.copy_(inputs[-1])
        reqs, zeros = (
            [f"tapdump-{number}-{i}" for i in range(len(counts))],
            torch.zeros(PADDED, device=device).long(),
        )
        with no_waiting(device):
            for req in reqs:
                recorder.add_request(NewRequest(req, [0], 1))
            recorder.begin_step()
            recorder.record_batch(
                reqs,
                num_scheduled_tokens=counts,
                num_computed_tokens=counts * 0,
                num_logits=counts * 0,
                is_prefilling=counts > 0,
                num_tokens_after_padding=PADDED,
            )
            replay()
            if number == 0:
                recorder.record_checkpoint("sometimes", x)
            recorder.record_inputs(input_ids=zeros, positions=zeros, seq_lens=zeros, num_computed_tokens=zeros)
            recorder.end_step()
            recorder.finish_requests(reqs)
    recorder.close()
    op.direct_to(None)

    steps = [decode_step(json.loads(line), len(NAMES)) for line in path.read_text().splitlines()[1:]]
    assert [step.rows.tolist() for step in steps] == [[3, 4, 6, 7], [0], [0, 3, 4, 5]]
    for step, given in zip(steps, inputs, strict=True):
        dump = torch.load(tap / step.dump, weights_only=True)
        for column, vectors in enumerate((model[0](given)[step.rows], model(given)[step.rows])):
            expected = plain.fingerprint(vectors).numpy().view(PACKED)["hash"][:, 0]
            assert step.fingerprints.hashes[:, column].tolist() == expected.tolist()
            assert torch.equal(dump["cps"][NAMES[column]], vectors)
    # missing, not repeated
    assert [bool(step.fingerprints.hashes[:, 2].any()) for step in steps] == [True, False, False]
