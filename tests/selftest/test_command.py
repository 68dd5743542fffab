"""The command, in a process of its own: it forks, which a process that has used CUDA cannot."""

import getpass
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tapreport.analyze.result.errors import InputError
from tapreport.selftest.environment import find_environment

pytestmark = pytest.mark.slow


@pytest.fixture
def temporary(tmp_path):
    (path := tmp_path / "temporary files").mkdir()
    return path


@pytest.fixture
def start(temporary):
    def run(*args, setup=""):
        script = f"from tapreport.selftest import run\n{setup}\nfrom tapreport.analyze.cli import main; main()"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        env = os.environ | {"TMPDIR": str(temporary)}
        return subprocess.Popen([sys.executable, "-c", script, "selftest", *args], env=env, text=True, **pipes)

    return run


@pytest.fixture
def selftest(start):
    def run(*args, setup=""):
        out, err = (process := start(*args, setup=setup)).communicate()
        return process.returncode, out, err

    return run


def left_behind(temporary):
    """Its files, and the processes that were given it as their TMPDIR."""

    def environment(path):
        try:
            return path.read_bytes()
        except OSError:
            return b""

    given = f"TMPDIR={temporary}".encode()
    return [*temporary.iterdir(), *(p for p in Path("/proc").glob("[0-9]*/environ") if given in environment(p))]


def test_it_passes_on_a_cpu_and_says_what_it_could_not_run(selftest, temporary):
    no_engine = "import sys; sys.modules.update(vllm=None, transformers=None); assert 'triton' not in sys.modules"
    code, out, err = selftest("--device", "cpu", "--json", setup=no_engine)
    result = json.loads(out)
    assert (code, result["verdict"], result["findings"]) == (0, "clean", []), err
    ran = {check["name"] for check in result["checks"] if check["ran"]}
    reasons = {check["name"]: check["reason"] for check in result["checks"] if not check["ran"]}
    for level in ("guard", "light", "deep"):
        assert {f"{level}: {name}" for name in ("logits", "warm-up", "healthy run", "planted faults")} <= ran
        assert "CPU" in reasons[f"{level}: host syncs"]
    assert {"kernels: numba: fingerprints", "kernels: interpreted triton: fingerprints"} <= ran
    assert sum(name.startswith("timing: ") for name in (*ran, *reasons)) == 9
    assert all(reasons.values())
    timing = result["timings"][0]
    assert min(timing["device_ms"], timing["copy_ms"], timing["bytes_read"]) > 0 and timing["target_ms"] is None
    assert (result["environment"]["device"], result["environment"]["kernels"]) == ("cpu", "numba")
    assert not re.search(rf'[" ]/\w|\b{re.escape(socket.gethostname())}\b|\b{getpass.getuser()}\b', out)
    assert "deep: planted faults" in err and "FAULT" not in err
    assert left_behind(temporary) == []


def test_a_kernel_that_is_broken_on_purpose_is_a_fault(selftest):
    broken = """
import sys; sys.modules["triton"] = None  # its interpreter is slow
from tapreport.tap.kernels import Kernels, cpu
for name in (name for name in vars(Kernels) if not name.startswith("_") and callable(getattr(cpu, name))):
    setattr(cpu, name, lambda *args, **kwargs: None)
run.PARTS = {"kernels": run.PARTS["kernels"]}
"""
    code, out, _ = selftest("--device", "cpu", setup=broken)
    assert code == 1
    assert out.startswith("FAULT  a kernel differs from the reference")


def test_a_triton_kernel_that_is_slightly_wrong_is_a_fault(selftest):
    """Its rows of huge numbers overflow, and nothing else changes."""
    broken = """
import os, sys; os.environ["TRITON_INTERPRET"] = "1"; sys.modules["numba"] = None
import torch, triton.language as tl
from tapreport.selftest import kernels
from tapreport.tap.kernels import gpu
gpu.fingerprints._HIGH = tl.constexpr(2.0**127)
kernels.DTYPES, kernels.LOGITS_DTYPES = [torch.float32], []
run.PARTS = {"kernels": run.PARTS["kernels"]}
"""
    code, out, _ = selftest("--device", "cpu", "--json", setup=broken)
    assert code == 1
    assert "huge, tiny and zero rows: differs from the reference in norms" in json.loads(out)["findings"][0]["message"]


def test_a_part_that_raises_dies_or_hangs_hides_no_other(selftest, temporary):
    parts = """
import getpass, os, socket, time
from tapreport.analyze.result.finding import Coverage
def raises(runtime, folder):
    yield Coverage("before the error", True)
    print("a compiler's chatter")
    raise OSError(f"{getpass.getuser()}@{socket.gethostname()} cannot read {folder}/kernel.so or '/opt/lib.so'")
def hangs(runtime, folder):
    time.sleep(600)
def works(runtime, folder):
    yield Coverage("the last", True)
run.PARTS = {"raises": raises, "dies": lambda *_: os.kill(os.getpid(), 9), "hangs": hangs, "works": works}
isolated = run.isolated
run.isolated = lambda part, seconds: isolated(part, 0.2 if "hangs" in getattr(part, "args", ()) else seconds)
"""
    code, out, _ = selftest("--device", "cpu", "--json", setup=parts)
    result = json.loads(out)
    assert code == 1
    assert [check["name"] for check in result["checks"] if check["ran"]] == ["before the error", "the last"]
    raised, died, hung = result["findings"]
    assert raised["message"].startswith("<user>@<host> cannot read <path> or '<path>' (at tapreport.selftest.")
    assert "signal 9" in died["message"]
    assert (hung["kind"], hung["missing_evidence"]) == ("not_run", True)
    assert left_behind(temporary) == []


def test_too_little_memory_for_the_decoder_is_inconclusive(selftest):
    full = """
import torch
from tapreport.selftest import decoder
def allocate(*args):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")
decoder.PagedDecoder.__init__ = allocate
run.PARTS = {"decoder": run.PARTS["decoder"]}
"""
    code, out, _ = selftest("--device", "cpu", setup=full)
    assert code == 3
    assert "too little memory is free" in out


def test_being_stopped_leaves_nothing_behind(start, temporary):
    with start("--device", "cpu", setup='run.PARTS = {"decoder": run.PARTS["decoder"]}') as process:
        assert any("guard: logits" in line for line in process.stderr)  # its writer is running
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert left_behind(temporary) == []


def test_a_device_that_does_not_exist_is_bad_input(selftest):
    code, out, _ = selftest("--device", "cuda:256", "--json")  # torch would read this as cuda:0
    assert code == 2
    assert "--device cuda:256 does not exist" in json.loads(out)["error"]


@pytest.mark.parametrize("device", ["", "gpu", "meta", "cuda:-1", "cuda:"])
def test_what_is_no_device_is_refused(device):
    with pytest.raises(InputError, match="use cpu, cuda or cuda:N"):
        find_environment(device)
