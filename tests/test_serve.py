"""The whole job as a user does it: `vllm serve`, two identical completions, `tapreport DIR --steps A-B`."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fixtures.server import call, fetch, serve

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BIN = Path(sys.executable).parent
FLAGS = [MODEL, "--enforce-eager", "--max-model-len=256", "--max-num-seqs=4", "--max-num-batched-tokens=256"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its folder and its port."""
    folder = tmp_path_factory.mktemp("server")
    with serve(folder, FLAGS, {"VLLM_TAP": "1"}) as port:
        yield folder, port


def test_two_identical_completions(server):
    tmp_path, port = server

    def tapreport(*flags):
        return subprocess.run([BIN / "tapreport", "vllm-tap", *flags], cwd=tmp_path, capture_output=True, text=True)

    body = {
        "model": MODEL,
        "prompt": "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,",  # no near tie follows, so the two stay twins
        "max_tokens": 24,
        "temperature": 0,
        "ignore_eos": True,
    }
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda _: call(port, "/v1/completions", body), range(2)))
        text, data = tapreport("--steps", "4-20"), tapreport("--steps", "4-20", "--json")  # while it still serves

    assert (text.returncode, data.returncode) == (0, 0), text.stdout + text.stderr
    assert text.stdout.startswith("CLEAN")
    rows = {check["name"]: check["rows"] for check in json.loads(data.stdout)["checks"] if check["ran"]}
    assert rows["pairs"] >= 12
    assert rows["sampler"] >= 32
    timelines = json.loads(tapreport("--json").stdout)["tokens"]
    assert sorted(line["text"] for line in timelines) == sorted(answer["choices"][0]["text"] for answer in answers)
    assert timelines[0]["text"].startswith(" 13, 14,")
    assert {line["req"].rsplit("-", 2)[0] for line in timelines} == {answer["id"] for answer in answers}
    assert (tmp_path / "server.log").read_text().count("tapreport: rank 0 armed") == 1


TEXT = {"prompt": "One, two, three, four,"}
CHAT = {"messages": [{"role": "user", "content": "Count: one, two, three, and so on."}]}
ASKED = {
    "text alone": TEXT,
    "ids and logprobs": TEXT | {"logprobs": 1, "return_token_ids": True},
    "echo": TEXT | {"logprobs": 0, "echo": True},
    "a stop string": TEXT | {"stop": " seven"},
    "two prompts, two samples": {"prompt": ["Café", "你好，"], "n": 2, "temperature": 1, "logprobs": 0},  # noqa: RUF001
    "stream": TEXT | {"stream": True, "logprobs": 0, "return_tokens_as_token_ids": True},
    "chat": CHAT | {"logprobs": True, "return_token_ids": True},
    "chat stream": CHAT | {"stream": True, "stream_options": {"include_usage": True}},
}


@pytest.fixture(scope="module")
def replies(server):
    saved = {}
    for name, body in ASKED.items():
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        saved[name] = fetch(server[1], path, {"model": MODEL, "max_tokens": 6, "temperature": 0} | body).decode()
    time.sleep(1)  # within which a record is on disk
    return saved


@pytest.fixture
def check(server, tmp_path, report):
    def run(reply):
        (path := tmp_path / "reply.json").write_text(reply, encoding="utf-8")
        return report(server[0] / "vllm-tap", "--response", path)

    return run


@pytest.mark.parametrize("name", ASKED)
def test_a_saved_reply_is_what_the_worker_sampled(replies, check, name):
    result = check(replies[name])
    assert (result.code, result.rows["response"] > 0) == (0, True)
    assert "reply:" not in result.unchecked


@pytest.mark.parametrize(
    ("edit", "kind"),
    [
        (lambda choice: choice["token_ids"].reverse(), "token_mismatch"),
        (lambda choice: choice["prompt_token_ids"].insert(0, 1), "token_mismatch"),
        (lambda choice: choice["logprobs"]["token_logprobs"].reverse(), "logprob_mismatch"),
        (lambda choice: choice.update(text=choice["text"].replace(" ", "")), "text_mismatch"),
        (lambda choice: choice.update(text=choice["text"][:-1]), "text_mismatch"),
    ],
)
def test_a_reply_that_changed_after_the_worker(replies, check, edit, kind):
    reply = json.loads(replies["ids and logprobs"])
    edit(reply["choices"][0])
    assert [fault["kind"] for fault in check(json.dumps(reply)).faults] == [kind]


def test_a_stream_that_lost_a_chunk(replies, check):
    chunks = replies["chat stream"].split("\n\n")
    assert [fault["kind"] for fault in check("\n\n".join(chunks[:2] + chunks[3:])).faults] == ["text_mismatch"]
