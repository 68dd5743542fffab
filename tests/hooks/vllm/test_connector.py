"""What a KV connector loads, against what was stored: in one tap, and across a prefill and a decode server's."""

import pytest

from fixtures.script import play
from tests.hooks.vllm.scripts import connector, edit_on_restore, faults_of, ids

pytestmark = pytest.mark.vllm

PROMPTS = {"healthy": ids(1, 70), "victim": ids(2, 102)}


def store(stage):
    yield
    for name, prompt in PROMPTS.items():
        stage.send(f"stores_{name}", prompt, 1)
        stage.step()


def load(stage):
    """In one layer, two rows of the longer prompt change places."""

    def swap(path, rows):
        if stage.broken and "layers.2." in path and len(rows) > 70:
            rows[[40, 41]] = rows[[41, 40]]
        return rows

    edit_on_restore(swap)
    yield
    for name, prompt in PROMPTS.items():
        stage.send(name, prompt, 3)
        stage.step()


def test_a_decode_server_against_its_prefill_server(engines, tmp_path, report):
    def serve(script, pod, role):
        engine, env = connector(tmp_path, role) | {"dtype": "bfloat16"}, {"VLLM_TAP_DIR": str(tmp_path / "taps" / pod)}
        play(engines, script, "mistral", tmp_path / pod, True, engine=engine, env=env)

    serve(store, "prefill", "kv_producer")
    serve(load, "decode", "kv_consumer")
    both = report(tmp_path / "taps")
    assert (faults_of(both), both.first("layer", "pos")) == ({("victim", "kv_changed")}, (2, 32))
    assert both.rows["kv loads"] == 64 + 96
    assert report(tmp_path / "taps", "--req", "healthy").code == 0
    assert "160 rows: no tap here stored them" in report(tmp_path / "taps/decode").unchecked
