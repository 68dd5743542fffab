"""A PEFT trainer against vLLM's rollouts, on SmolLM2 in bfloat16."""

import pytest
import torch

from fixtures.script import play
from tapreport.hooks.reference import record
from tests.hooks.vllm.scripts import LORA, SMOL

pytestmark = pytest.mark.vllm


def rollouts(stage):
    from vllm.lora.request import LoRARequest

    yield
    lora, encode = LoRARequest("policy", 1, str(stage.folder / "policy")), stage.llm.get_tokenizer().encode
    stage.send("tuned", encode("Once upon a time, in a small town"), 12, lora, temperature=1, seed=1)
    stage.send("bare", encode("My favourite thing to cook is"), 12, temperature=1, seed=2)
    stage.send("cool", encode("The trouble with long walks is"), 12, lora, temperature=0.7, seed=3)


@pytest.fixture(scope="module")
def folder(engines, tmp_path_factory):
    """It holds the rollouts' `tap`, and the trainer's for each temperature that it may state."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    folder = tmp_path_factory.mktemp("rollouts")
    torch.manual_seed(0)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
        LoraConfig(r=8, target_modules=["q_proj", "v_proj"]),
    )
    for weight in (each for name, each in model.named_parameters() if "lora_B" in name):
        torch.nn.init.normal_(weight, std=0.02)
    model.save_pretrained(folder / "policy")
    outputs = play(engines, rollouts, SMOL, folder, False, engine=LORA | {"dtype": "bfloat16"})
    for temperature in (None, 0.7, 1):
        with record(model, folder / str(temperature), level="light", temperature=temperature), torch.no_grad():
            for own in outputs.values():
                model(input_ids=torch.tensor([own["prompt"] + own["tokens"]]))
    return folder


def test_the_same_adapter_in_both(folder, report):
    result = report("diff", folder / "None", folder / "tap", "--req", "tuned")
    assert (result.code, result.rows["logprobs"]) == (0, 12)
    assert 0.7 < result.json["logprobs"]["ratio_min"] < 1 < result.json["logprobs"]["ratio_max"] < 1.4


def test_an_adapter_that_never_reached_the_rollout(folder, report):
    result = report("diff", folder / "None", folder / "tap", "--req", "bare")
    assert (result.code in (1, 3), "wrong_adapter" in result.kinds) == (True, True)


@pytest.mark.parametrize(("stated", "code"), [(None, 3), (0.7, 1), (1, 0)])
def test_raw_logprobs_against_a_trainer_that_may_divide_its_logits(folder, report, stated, code):
    result = report("diff", folder / str(stated), folder / "tap", "--req", "cool")
    assert (result.code, "logprob_mismatch" in result.kinds) == (code, code != 0)
