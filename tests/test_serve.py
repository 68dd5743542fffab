"""The whole job as a user does it: `vllm serve`, two identical completions, `tapreport DIR --steps A-B`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fixtures.server import call, serve

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BIN = Path(sys.executable).parent
FLAGS = [MODEL, "--enforce-eager", "--max-model-len=256", "--max-num-seqs=4", "--max-num-batched-tokens=256"]


def test_two_identical_completions(tmp_path):
    def tapreport(*flags):
        return subprocess.run([BIN / "tapreport", "vllm-tap", *flags], cwd=tmp_path, capture_output=True, text=True)

    body = {
        "model": MODEL,
        "prompt": "The capital of France is",
        "max_tokens": 24,
        "temperature": 0,
        "ignore_eos": True,
    }
    with serve(tmp_path, FLAGS, {"VLLM_TAP": "1"}) as port, ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda _: call(port, "/v1/completions", body), range(2)))
        text, data = tapreport("--steps", "4-20"), tapreport("--steps", "4-20", "--json")  # while it still serves

    assert (text.returncode, data.returncode) == (0, 0), text.stdout + text.stderr
    assert text.stdout.startswith("CLEAN")
    rows = {check["name"]: check["rows"] for check in json.loads(data.stdout)["checks"] if check["ran"]}
    assert rows["pairs"] >= 12
    assert rows["sampler"] >= 32
    timelines = json.loads(tapreport("--json").stdout)["tokens"]
    assert sorted(line["text"] for line in timelines) == sorted(answer["choices"][0]["text"] for answer in answers)
    assert "Paris" in timelines[0]["text"]
    assert {line["req"].rsplit("-", 2)[0] for line in timelines} == {answer["id"] for answer in answers}
    assert (tmp_path / "server.log").read_text().count("tapreport: rank 0 armed") == 1
