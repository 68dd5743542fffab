"""Decode against a prefill replay, from real vLLM."""

import pytest
import torch

from fixtures.engines import Request
from fixtures.faults import Fault

pytestmark = pytest.mark.vllm

PROMPT = [5, 9, 200, 17, 33]
STEP, POS = 5, 8


@pytest.mark.parametrize(
    ("model", "level", "faults", "marked"),
    [
        ("llama", "deep", [], None),
        ("mistral", "light", [], None),
        ("mistral", "deep", [Fault("scale", layer=2, factor=1.2)], "L2.mlp.out"),
        ("llama", "light", [Fault("scale", layer=1, factor=2)], "L2.kv"),
    ],
)
def test_decode_against_prefill(record, tap, report, model, level, faults, marked):
    served = record(model, [Request("live", PROMPT)], level, {"VLLM_TAP_VECTORS": f"{STEP}-{STEP}"}, faults=faults)
    replay = Request("replay-tapdump", (PROMPT + served.tokens["live"])[: POS + 1], {"max_tokens": 1})
    record(model, [replay], level, faults=faults)
    result = report("compare", tap / f"vec-rank0-step{STEP}.pt", tap / "vec-rank0-step1.pt", "--pos", POS)
    assert [row["phase"] for row in result.json["rows"]] == ["decode", "prefill"]
    assert (len(result.json["checkpoints"]), result.json["not_compared"]) == (43 if level == "deep" else 6, [])
    assert (result.code, [finding["checkpoint"] for finding in result.findings]) == (
        (1, [marked]) if marked else (0, [])
    )
    assert len(report(tap).json["other_runs"]) == 1


def test_checkpoints_hold_what_their_names_say(engines, record, tap):
    """Against plain transformers, for both of vLLM's code paths."""
    from fixtures import models

    reference = models.build("llama")(torch.tensor([PROMPT]), output_hidden_states=True)
    states = [state[0].detach() for state in reference.hidden_states]
    for number, model in enumerate(["llama", "mistral"]):
        record(model, [Request("tapdump", PROMPT, {"max_tokens": 1})], "deep", {"VLLM_TAP_DIR": str(tap / str(number))})
    llama, mistral = (torch.load(tap / f"{n}/vec-rank0-step1.pt", weights_only=True)["cps"] for n in range(2))
    close = {"atol": 2e-3, "rtol": 1e-3}
    torch.testing.assert_close(llama, mistral, **close)
    torch.testing.assert_close(
        [llama[n] for n in ("embed", "L0.resid", "L1.resid", "L2.resid", "final")], states, **close
    )
    torch.testing.assert_close(llama["logits"][-1], reference.logits[0, -1].detach(), **close)
    by_head = [llama[f"L1.attn.{part}"].view(len(PROMPT), 2, 32) for part in "kv"]
    assert torch.equal(llama["L1.kv"], torch.cat(by_head, -1).flatten(1))
