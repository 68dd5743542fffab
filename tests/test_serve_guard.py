"""Production, as a user has it: `vllm serve` at `guard`, from a fault to the alert, the metric and the request."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fixtures import faults
from fixtures.server import call, fetch, serve
from tests.writers import wait_for_writers, wait_until

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = [MODEL, "--enforce-eager", "--max-model-len=256", "--max-num-seqs=4", "--max-num-batched-tokens=256"]
TAPREPORT = Path(sys.executable).with_name("tapreport")
QUESTIONS = {"victim": "Where is the old lighthouse of Alexandria?", "bystander": "Name three kinds of bread."}


def test_from_a_fault_to_the_alert_the_metric_and_the_request_by_its_text(tmp_path):
    tap, log = tmp_path / "tap", tmp_path / "server.log"

    def ask(name):
        body = {"model": MODEL, "messages": [{"role": "user", "content": QUESTIONS[name]}], "ignore_eos": True}
        sampling = {"max_tokens": 12, "temperature": 0.7, "top_p": 0.9}
        return call(port, "/v1/chat/completions", body | sampling, {"X-Request-Id": name})

    def tapreport(*args):
        done = subprocess.run([TAPREPORT, *args, "--json"], capture_output=True, text=True)
        return done.returncode, json.loads(done.stdout)

    def faults_counted():
        return re.findall(
            r'^tapreport_findings_total\{kind="(\w+)",severity="fault"\} 1', fetch(metrics, "/metrics").decode(), re.M
        )

    fault = faults.Fault("bit_flip", "victim", step=6, layer=17, pos=36, index=5)  # after the system prompt's block
    env = {"VLLM_TAP": "guard", "VLLM_TAP_DIR": str(tap)} | faults.environment([fault])
    command = [TAPREPORT, "watch", tap, "--metrics-port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
        try:
            metrics = int(re.search(r"127\.0\.0\.1:(\d+)", watch.stderr.readline())[1])
            with serve(tmp_path, FLAGS, env) as port, ThreadPoolExecutor(2) as pool:
                assert faults_counted() == []
                victim, bystander = pool.map(ask, QUESTIONS)
                alert = wait_until(lambda: re.search(r"tapreport: FAULT (.*); run: tapreport (.*)", log.read_text()))
                assert re.fullmatch(rf"kv_changed step \d+ rank 0 req {victim['id']}\S* at L17.kv", alert[1])
                assert tapreport(*alert[2].split())[0] == 1
                assert wait_until(faults_counted) == ["kv_changed"]
                assert json.loads(watch.stdout.readline())["layer"] == 17

                for text in ("lighthouse of Alexandria", victim["choices"][0]["message"]["content"]):
                    code, found = tapreport(tap, "--text", text, "--since", "1h")
                    assert (code, found["findings"][0]["layer"], victim["id"] in found["tokens"][0]["req"]) == (
                        1,
                        17,
                        True,
                    )
                code, found = tapreport(tap, "--text", "kinds of bread")
                assert (
                    code,
                    found["tokens"][0]["text"].startswith(bystander["choices"][0]["message"]["content"][:5]),
                ) == (0, True)
                assert tapreport("set", tap, "--level", "light")[0] == 0
        finally:
            watch.terminate()
    wait_for_writers(tap)
    assert [each["kind"] for each in tapreport(tap)[1]["findings"]] == ["kv_changed"]  # a shutdown is no abrupt end
