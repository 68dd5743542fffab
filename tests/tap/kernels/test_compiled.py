"""The Triton kernels as they compile for real GPUs. Each test has a process without the interpreter."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

COSTS = """
import json
from bench.gpu.steps import StepCosts
from tapreport.selftest.shapes import SHAPES
costs = StepCosts()
found = {shape.name: [[each._asdict() for each in step] for step in costs.of(shape, 64, 3)] for shape in SHAPES[1:]}
print(json.dumps([costs.late_compilations, found]))
"""
FOR_AMD = """
import torch
from fixtures.offline_gpu import MI300X, compile_only
names = set()
compile_only(MI300X, lambda launch: names.add(launch.compiled.name) if launch.compiled.asm["hsaco"] else None)
from tapreport.selftest import kernel_cases as cases
from tapreport.tap.kernels import gpu
cases.read_logits(torch.zeros(1, 20000).bfloat16().to, gpu, torch.device("cpu"))
cases.read_caches(torch.zeros(2, 1, 1, 1, 8).to(torch.float8_e4m3fnuz).to, [[0], [0]], [0], gpu, torch.device("cpu"))
print(len(names))
"""
WITH_AN_OLD_TRITON = """
import triton
triton.__version__ = "3.3.1"
from tapreport.tap.kernels import kernels_for
print(kernels_for("cuda", may_wait=True).BACKEND, flush=True)
kernels_for("cuda")
"""


def run(code, folder):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    return subprocess.run([sys.executable, "-c", code], env=env, text=True, capture_output=True, check=False)


@pytest.fixture(scope="module")
def on_sm_90(tmp_path_factory):
    done = run(COSTS, tmp_path_factory.mktemp("triton"))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_no_step_waits_for_the_compiler(on_sm_90):
    assert on_sm_90[0] == 0


def test_a_decode_step_reads_each_row_once_and_keeps_its_states_within_the_budget(on_sm_90):
    """At batch 64, where Qwen3.5's states are 4 GB. Its new rows and the states' samples come on top of 64 MB."""
    for name, layers, width in (("Qwen3-8B", 36, 2048), ("Qwen3.5-MoE", 10, 1024)):
        for step in on_sm_90[1][name]:
            before_logits = step[: [each["name"] for each in step].index("select_best") - 3]
            read = sum(each["bytes_read"] for each in before_logits) - 64 * layers * width * 2
            assert 48 << 20 < read < 70 << 20


def test_wide_rows_take_few_instructions_in_short_threads(on_sm_90):
    launches = [each for step in on_sm_90[1]["Qwen3.5-MoE"] for each in step if each["elements"] > 1 << 21]
    assert {"fingerprint_rows", "reduce_rows"} <= {each["name"] for each in launches}
    assert max(each["instructions"] / each["elements"] for each in launches) < 90
    assert max(each["longest_thread"] for each in launches) < 12_000


def test_the_kernels_compile_for_amd(tmp_path):
    done = run(FOR_AMD, tmp_path)
    assert done.stdout.split() == ["7"], done.stderr


def test_an_old_triton_leaves_the_reference_the_plain_kernels_and_a_server_a_reason(tmp_path):
    done = run(WITH_AN_OLD_TRITON, tmp_path)
    assert done.stdout.split() == ["torch"]
    assert "they need Triton 3.4 or later, and this is 3.3.1" in done.stderr.splitlines()[-1]
