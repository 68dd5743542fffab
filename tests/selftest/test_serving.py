"""Each check of the small decoder fails when the tap does what it is there to catch."""

from dataclasses import replace
from itertools import count

import pytest
import torch
from triton import knobs

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.selftest import serving
from tapreport.selftest.decoder import NUM_BLOCKS, PagedDecoder
from tapreport.selftest.faults import FAULTS
from tapreport.selftest.runtime import CpuRuntime
from tapreport.selftest.scheduler import GRAPH_SIZES, schedule_traffic
from tapreport.tap.recorder import Recorder

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(gpu, tmp_path, monkeypatch):
    def run(skipped, level="light"):
        monkeypatch.setattr(serving, "LEVELS", [level])
        monkeypatch.setattr(serving, skipped, lambda *args: ())
        with torch.inference_mode():
            outcomes = list(serving.check_serving(gpu, tmp_path))
        ran = {each.name for each in outcomes if isinstance(each, Coverage) and each.ran}
        return [each for each in outcomes if isinstance(each, Finding)], ran

    return run


@pytest.fixture
def healthy(serve):
    return lambda: serve("_check_faults")


@pytest.fixture
def tamper(monkeypatch):
    """Makes a method of the recorder do something more, in every call or in the nth."""

    def patch(method, action, nth=None):
        real, calls = getattr(Recorder, method), count(1)

        def tampered(self, *args, **kwargs):
            if nth in (None, next(calls)):
                action(*args)
            real(self, *args, **kwargs)

        monkeypatch.setattr(Recorder, method, tampered)

    return patch


def compile_a_kernel(*args):
    knobs.runtime.jit_post_compile_hook(key="", repr="", fn=None, compile={}, is_manual_warmup=False)


def kinds(findings):
    return [finding.kind for finding in findings]


def test_a_host_that_is_slow_once_is_no_sync(healthy, tamper, gpu):
    tamper("warm_up", compile_a_kernel)
    tamper("record_sampled", lambda *args: gpu.synchronize(), nth=len(list(schedule_traffic())) + 3)
    assert healthy() == ([], {"light: logits", "light: host syncs", "light: warm-up", "light: healthy run"})


def test_a_tap_that_changes_one_bit_of_the_logits(healthy, tamper):
    tamper("record_logits", lambda name, logits: logits[0, :1].view(torch.int16).bitwise_xor_(1), nth=9)
    (finding,), _ = healthy()
    assert finding.kind == "logits_changed" and "in 1 step. Step 9 " in finding.message


def test_a_sync_that_torch_knows_of(healthy, tamper, gpu):
    tamper("record_sampled", lambda *args: gpu.read_on_host())
    assert kinds(healthy()[0]) == ["host_sync"]
    assert gpu.sync_mode == "default"


def test_a_sync_that_torch_does_not_know_of(healthy, tamper, gpu):
    tamper("add_request", lambda *args: gpu.synchronize())
    (finding,), _ = healthy()
    assert finding.kind == "host_sync" and finding.message.startswith("4 steps returned only after")


def test_a_kernel_that_is_compiled_while_serving(healthy, tamper):
    tamper("record_logits", compile_a_kernel, nth=5)
    assert kinds(healthy()[0]) == ["late_compile"]


def test_a_false_alarm(healthy, monkeypatch):
    real = Recorder.record_sampled
    monkeypatch.setattr(Recorder, "record_sampled", lambda self, tokens, counts: real(self, tokens ^ 1, counts))
    assert kinds(healthy()[0]) == ["false_alarm"]


def test_a_report_that_is_clean_because_a_check_did_not_run(healthy, monkeypatch):
    monkeypatch.setattr(Recorder, "record_logprobs", lambda *args: None)
    (finding,), _ = healthy()
    assert finding.kind == "check_not_run" and "logprobs" in finding.message


def test_a_tap_that_reads_only_part_of_each_row_misses_faults(serve, monkeypatch):
    real = Recorder.bind_caches

    def bind(self, groups, **kwargs):
        halves = {n: {name: view.chunk(2, 3)[0] for name, view in group.views.items()} for n, group in groups.items()}
        real(self, {n: replace(group, views=halves[n]) for n, group in groups.items()}, **kwargs)

    monkeypatch.setattr(Recorder, "bind_caches", bind)
    findings, _ = serve("_check_healthy")
    assert [finding.title for finding in findings] == [f"{fault.name} was missed at light" for fault in FAULTS[:2]]


def test_a_graph_without_the_op_gives_the_wrong_layer(serve, gpu, monkeypatch):
    def capture(forward):
        with monkeypatch.context() as patch:
            patch.setattr(forward.func.__self__, "_take", lambda name, tensor: None)
            return CpuRuntime().capture(forward)

    monkeypatch.setattr(gpu, "capture", capture)
    findings, _ = serve("_check_healthy", "deep")
    assert any("must give nonfinite at L2.mlp.out, and gave nonfinite at L3.kv" in each.message for each in findings)


def test_a_replay_runs_no_python_and_reads_the_same_buffers():
    calls, inputs = [], torch.zeros(4)

    def forward():
        calls.append(None)
        low, high = (inputs + 1).chunk(2)
        return low * high.topk(1).values

    replay = CpuRuntime().capture(forward)
    inputs += torch.arange(4)
    assert replay().tolist() == [4, 8] and replay() is replay() and len(calls) == 1


def test_the_traffic_pads_every_graph_and_reuses_blocks():
    steps = [schedule for schedule, _ in schedule_traffic()]
    assert set(GRAPH_SIZES) <= {step.num_tokens_after_padding for step in steps if len(step.reqs) not in GRAPH_SIZES}
    given = [block for step in steps for _, groups in step.admitted for blocks in groups for block in blocks]
    assert len(set(given)) < len(given)
    decoder = PagedDecoder(torch.device("cpu"), None)
    assert (decoder.states.nbytes + decoder.windows.nbytes) / NUM_BLOCKS * max(GRAPH_SIZES) < 200_000
