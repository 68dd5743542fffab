"""The whole job as a user does it: `vllm serve`, two identical completions, `tapreport DIR --steps A-B`."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from fixtures import rig

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BIN = Path(sys.executable).parent


def call(port, path, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        return json.load(connection.getresponse())


@contextmanager
def serve(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", str(port), "--enforce-eager", "--max-model-len", "256"]
    log, env = folder / "server.log", rig.environment() | {"VLLM_TAP": "1"}
    with log.open("w") as file:
        command = [BIN / "vllm", "serve", MODEL, *flags, "--max-num-seqs", "4", "--max-num-batched-tokens", "256"]
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while True:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            with suppress(ConnectionError):
                call(port, "/v1/models")
                break
            time.sleep(0.5)
        yield port
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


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
    with serve(tmp_path) as port, ThreadPoolExecutor(2) as pool:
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
