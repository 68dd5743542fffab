"""The noise floor on a trained model, whose massive activations a random one lacks. transformers is the engine."""

import pytest
import torch

from fixtures.flaws import Flaw
from tapreport.hooks.reference import record
from tapreport.hooks.reference.replay import Recipe, _WideProducts, load

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The history of the printing press begins in Mainz around 1440, when Johannes Gutenberg combined movable metal "
    "type, oil-based ink and a wooden screw press. Within fifty years, more than 200 cities had workshops.\n\n"
    "def merge(a, b):\n    return sorted(a + b)\n"
)
ON_THE_VERGE = "ll be deemed part of an effective technological"  # its second token all but becomes a second sink


@pytest.fixture(scope="module")
def lines():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)([TEXT, ON_THE_VERGE]).input_ids


def run(model, lines, folder, level="deep"):
    with record(model, folder, level=level), torch.no_grad(), _WideProducts():
        for line in lines:
            model(torch.tensor([line]))
    return folder


@pytest.fixture(scope="module")
def good(lines, tmp_path_factory):
    return run(load(Recipe(MODEL), "float32"), lines, tmp_path_factory.mktemp("good"))


@pytest.fixture(scope="module")
def model():
    return load(Recipe(MODEL), "bfloat16")


@pytest.mark.parametrize("level", ["deep", "light"])
def test_a_row_that_rounding_tips_into_a_massive_activation_is_no_fault(model, lines, good, tap, report, level):
    result = report("diff", good, run(model, lines, tap, level))
    assert (result.faults, result.rows["rows"]) == ([], sum(map(len, lines)))
    # If its best token changes by a wide margin, that is `unexplained`.
    assert {each["req"] for each in result.findings if each["missing_evidence"]} <= {"pass2-0"}
    usual = report("diff", good, tap, "--req", "pass1")
    assert (usual.code, "faint faults" in usual.unchecked) == (0, level == "light")


@pytest.mark.parametrize(("layer", "scale"), [(2, 1.25), (11, 1.25), (11, 2), (28, 1.25)])
def test_light_names_the_next_layer_once(model, lines, good, tap, report, layer, scale):
    with Flaw("scale", f"layers.{layer}.mlp", scale).inject(model):
        result = report("diff", good, run(model, lines[:1], tap, "light"))
    assert [(f["last_good"], f["checkpoint"]) for f in result.faults] == [(f"L{layer}.kv", f"L{layer + 1}.kv")]


def test_one_row_that_is_half_too_long(model, lines, good, tap, report):
    def stretch(module, args, output):
        output[:, 30] *= 1.5

    with model.model.layers[14].mlp.register_forward_hook(stretch):
        result = report("diff", good, run(model, lines[:1], tap))
    assert (result.code, *result.first("checkpoint", "pos")) == (1, "L14.mlp.out", 30)


def test_a_wrong_rope_base_is_not_taken_for_another_layout(model, lines, tap, report, monkeypatch):
    monkeypatch.setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq**0.8)
    monkeypatch.setattr(model.config, "_attn_implementation", "eager")  # only other code may have another layout
    result = report("reference", run(model, lines[:1], tap))
    assert (*result.first("checkpoint"), result.findings[0]["evidence"]["pattern"]["name"]) == ("L0.attn.q", "rotated")
