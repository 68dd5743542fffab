"""`probe` on a healthy server, and on servers that it cannot use. tests/test_walkthrough.py has it find a fault."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tapreport.analyze.probe import watch
from tests.released import missing_keys
from tests.toy import record


class Untapped(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"data": [{"id": "served"}]})

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.answer(self.server.completion)

    def answer(self, body):
        self.send_response(401 if self.headers["Authorization"] != "Bearer dummy" else 400 if "error" in body else 200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(watch, "WAIT_SECONDS", 0)
    with HTTPServer(("127.0.0.1", 0), Untapped) as running:
        running.url, running.bodies = f"127.0.0.1:{running.server_port}", []
        running.completion = {"choices": [{"prompt_token_ids": [1, 2], "token_ids": [3, 4]}] * 2}
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


@pytest.fixture
def refusal(cli):
    def run(*args):
        result = cli("probe", *args)
        assert (result.code, "Traceback" in result.err) == (2, False)
        return result.err

    return run


@pytest.mark.vllm
def test_a_healthy_server_is_clean_each_time(tmp_path, tap, cli, report, monkeypatch):
    from fixtures import models
    from fixtures import server as real

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    flags = [*real.flags_for(models.save("mistral", tmp_path)), "--enforce-eager", "--tensor-parallel-size=2"]
    env = {"VLLM_TAP": "1", "VLLM_TAP_DIR": str(tap), "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with real.serve(tmp_path, flags, env) as port:
        command = ["probe", f"http://127.0.0.1:{port}/v1", tap, "--tokens", ",".join(map(str, range(40)))]
        text, result = cli(*command, "--max-tokens", 3), report(*command, "--max-tokens", 20)
    assert (text.code, text.out.startswith("CLEAN")) == (0, True), text.out + text.err
    assert (result.code, result.rows["replay"], result.rows["pairs"] >= 19) == (0, 2 * 19, True)
    assert missing_keys("probe", result.json) == set()
    admitted = [
        each
        for line in (tap / "tap-rank0.jsonl").read_text().splitlines()
        for each in json.loads(line).get("admitted", ())
    ]
    assert [each["cached"] for each in admitted if "replay" in each["req"]] == [0, 0, 0]


def test_an_untapped_server(server, tap, refusal):
    assert "VLLM_TAP=1" in refusal(server.url, tap, "--prompt", "hi")
    assert server.bodies == []
    stale = refusal(f"http://{server.url}/v1/", record(tap), "--tokens", "[1, 2]")
    assert "its requests did not appear there" in stale
    assert [(body["model"], body["prompt"]) for body in server.bodies] == [("served", [[1, 2], [1, 2]])]


def test_the_key(server, tap, refusal, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "other-dummy")
    said = refusal(server.url, tap, "--prompt", "hi")
    assert ("refused the key" in said, "other-dummy" in said) == (True, False)
    monkeypatch.delenv("OPENAI_API_KEY")
    assert "set OPENAI_API_KEY" in refusal(server.url, tap, "--prompt", "hi")


@pytest.mark.parametrize(
    ("answer", "words"), [({"error": {"message": "too long"}}, "400: too long"), ({"choices": [{}]}, "token ids")]
)
def test_a_bad_answer(server, tap, refusal, answer, words):
    server.completion = answer
    assert words in refusal(server.url, record(tap), "--prompt", "hi")


def test_an_unreachable_or_silent_server(server, tap, refusal):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{ours.getsockname()[1]}"
        assert "cannot reach" in refusal(url, tap, "--prompt", "hi")
        ours.listen()
        assert "--timeout" in refusal(url, tap, "--prompt", "hi", "--timeout", 0.1)


def test_bad_usage(server, tap, refusal):
    assert "either --prompt" in refusal(server.url, tap)
    assert "either --prompt" in refusal(server.url, tap, "--prompt", "hi", "--tokens", "1")
    assert "not a list of token ids" in refusal(server.url, tap, "--tokens", "1,two")
    assert "not a server's address" in refusal("http://", tap, "--prompt", "hi")
