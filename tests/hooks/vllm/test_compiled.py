"""Under torch.compile, with one compile cache for tapped and untapped servers."""

from dataclasses import dataclass

import pytest

from fixtures.engines import Request

pytestmark = pytest.mark.vllm

TWINS = [Request(name, [5, 9, 200], {"max_tokens": 5, "logprobs": -1}) for name in ("a", "b")]
ENGINE = {"enforce_eager": False, "max_logprobs": -1, "logprobs_mode": "raw_logits"}
# Hooks added after tracing would not fire, so the fault goes inside the attention op: layer 0, position 4, one twin.
FAULT = """
from fixtures.rig.attention import TorchImpl
forward = TorchImpl.forward
def faulty(self, layer, query, key, value, cache, metadata, output, *args, **kwargs):
    forward(self, layer, query, key, value, cache, metadata, output, *args, **kwargs)
    if metadata is not None and metadata.seq_lens.tolist() == [5, 5] and "0" in layer.layer_name:
        output[1] *= 3
    return output
TorchImpl.forward = faulty
"""


@dataclass
class Served:
    logits: dict
    compiled: bool  # and not loaded from the cache
    graphs: list  # the source of those that it added to the cache
    tap: object


@pytest.fixture(scope="module")
def serve(engines, tmp_path_factory):
    cache = tmp_path_factory.mktemp("compile-cache")

    def run(model, level):
        tap, before = tmp_path_factory.mktemp("tap"), set(cache.rglob("computation_graph.py"))
        env = {"VLLM_TAP": level, "VLLM_TAP_DIR": str(tap), "TORCH_COMPILE_DISABLE": "0", "VLLM_CACHE_ROOT": str(cache)}
        result = engines.run(model, TWINS, engine=ENGINE, env=env, setup=FAULT, config={"num_hidden_layers": 2})
        graphs = [path.read_text() for path in set(cache.rglob("computation_graph.py")) - before]
        return Served(result.logprobs, "Compiling a graph" in result.log, graphs, tap)

    return run


@pytest.fixture(scope="module")
def untapped(serve):
    served = serve("mistral", "0")
    assert (served.compiled, len(served.logits["a"][0])) == (True, 256)
    return served


def assert_found_at(checkpoint, result):
    assert result.first("kind", "step", "checkpoint") == ("pair_split", 3, checkpoint)
    assert "not taken" not in result.unchecked


def test_light_reuses_the_untapped_cache(untapped, serve, report):
    light = serve("mistral", "light")
    assert (light.compiled, light.graphs, light.logits) == (False, [], untapped.logits)
    assert_found_at("L1.kv", report(light.tap))


def test_ops_has_a_key_of_its_own_and_the_same_logits(untapped, serve, report):
    ops = serve("mistral", "ops")
    assert (ops.compiled, ops.logits) == (True, untapped.logits)
    assert_found_at("L0.attn.heads", report(ops.tap))


def test_an_untapped_graph_does_not_hide_deep_and_its_own_is_reused(untapped, serve, report):
    first, second = serve("mistral", "deep"), serve("mistral", "deep")
    assert (first.compiled, second.compiled) == (True, False)
    for served in (first, second):
        assert_found_at("L0.attn.heads", report(served.tap))
    assert "can change fusion" in report(first.tap).out


def test_a_deep_graph_does_not_reach_an_untapped_server(serve, report):
    deep, off = serve("llama", "deep"), serve("llama", "0")
    assert_found_at("L0.attn.heads", report(deep.tap))
    assert [["ops.tapreport.take" in graph for graph in served.graphs] for served in (deep, off)] == [[True], [False]]
