"""Each layer family at each level, on real vLLM. test_healthy.py and test_faults.py have full attention."""

from dataclasses import dataclass, field
from functools import cache

import pytest
import torch

from fixtures.engines import Engines, Request
from fixtures.faults import Fault
from tests.hooks.vllm.headers import checkpoints

pytestmark = pytest.mark.vllm

LEVELS = ["light", "ops", "deep"]
# Longer than the sliding window. In each step, some request then completes one of the indexer's pools of 4.
PROMPT = [5, 9, 200, 17, 33, 41, 8, 77, 120, 64]
LAST = 3  # the step of the faults
RAW = {"max_logprobs": -1, "logprobs_mode": "raw_logits", "async_scheduling": False}
UNAUDITED = "an indexer's rows are fingerprinted when they are written, and not audited later"


@dataclass(frozen=True)
class Kind:
    """A kind of layer: its checkpoints at `light`, and those of its mixer and its MLP at `ops`."""

    light: str
    mixer: str
    mlp: str = ""

    def parts(self, level, hyper):
        joins = ("hc.attn hc.streams", "hc.mlp") if hyper else ("", "")
        deep = f"attn.in {self.mixer} attn.out {joins[0]} mlp.in {self.mlp} mlp.out {joins[1]} resid"
        return {"light": self.light, "ops": f"{self.mixer} {self.mlp}", "deep": deep}[level].split()


ROUTER = "moe.router moe.route"
ATTENTION = Kind("kv", "attn.q attn.k attn.v kv attn.heads")
EXPERTS = Kind("kv", ATTENTION.mixer, ROUTER)
MLA = Kind("kv", "mla.q mla.latent mla.rope kv mla.out")
MAMBA = Kind("conv state", "ssm.in conv state ssm.out")
GDN = Kind("conv state", "gdn.qkv gdn.gates conv state gdn.out", ROUTER)
KDA = Kind("conv state", "kda.qkv kda.gate kda.beta conv state kda.out")
SPARSE = Kind(
    "kv idx.tail idx.kv",
    "mla.q mla.latent kv idx.k idx.gate idx.q idx.weights idx.tail idx.kv idx.topk mla.out",
    ROUTER,
)


@dataclass(frozen=True)
class Family:
    layers: list[Kind]
    faults: dict[Fault, tuple[str, str]]  # where each shows at `light`, and at the other levels
    checks: set[str]  # of the ledger
    config: dict = field(default_factory=dict)


def negated(layer, module, req="victim"):
    """A norm that follows would undo a positive factor."""
    return Fault("scale", req, LAST, layer=layer, module=module, factor=-1)


FAMILIES = {
    "gemma": Family([ATTENTION] * 4, {negated(2, "self_attn.qkv_proj"): ("L2.kv", "L2.attn.q")}, {"cache"}),
    "moe": Family([EXPERTS] * 2, {Fault("route", "victim", LAST): ("L1.kv", "L0.moe.route")}, {"cache"}),
    "mla": Family([MLA] * 2, {negated(1, "self_attn.kv_a_layernorm"): ("L1.kv", "L1.mla.latent")}, {"cache"}),
    "mamba": Family(
        [ATTENTION, MAMBA],
        {negated(1, "mamba.in_proj"): ("L1.conv", "L1.ssm.in")},
        {"cache", "state"},
        {"layer_types": ["attention", "mamba"]},
    ),
    "gdn": Family(
        [GDN, EXPERTS], {negated(0, "linear_attn.in_proj_qkvz"): ("L0.conv", "L0.gdn.qkv")}, {"cache", "state"}
    ),
    "kda": Family(
        [KDA, SPARSE],
        {
            negated(0, "self_attn.in_proj_qkvbfg_a"): ("L0.conv", "L0.kda.qkv"),
            negated(1, "self_attn.fused_qkv_a_proj", "latent"): ("L1.kv", "L1.mla.q"),
        },
        {"cache", "state", "plan"},
    ),
}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with Engines(tmp_path_factory.mktemp("engines"), torchvision=True) as running:
        yield running


def twins(*names, tokens=LAST):
    """The late one is prefilled while the others decode."""
    asked = [Request(name, PROMPT, {"max_tokens": tokens, "logprobs": -1}) for name in ("twin-a", *names)]
    return [*asked, Request("late", PROMPT, {"max_tokens": tokens - 1, "logprobs": -1}, after=1)]


def job(model):
    family = FAMILIES[model]
    requests = twins("twin-b", *(fault.req for fault in family.faults))
    return {"requests": requests, "engine": RAW, "config": family.config, "faults": list(family.faults)}


@cache
def untapped(engines, model):
    return engines.run(model, **job(model))


def blind_spots(result):
    return [c["reason"] for c in result.json["checks"] if c["name"] == "checkpoints" and UNAUDITED not in c["reason"]]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("model", FAMILIES)
def test_same_logits_clean_until_a_fault_and_then_its_layer(engines, record, tap, report, model, level):
    family, on, off = FAMILIES[model], record(model, level=level, **job(model)), untapped(engines, model)
    assert [len(logits) for logits in on.logprobs["twin-a"]] == [256] * LAST
    assert on.logprobs == off.logprobs

    inside = [f"L{n}.{part}" for n, kind in enumerate(family.layers) for part in kind.parts(level, model == "kda")]
    assert checkpoints(tap) == ["embed"] * (level == "deep") + inside + ["final", "logits"]

    healthy = report(tap, "--steps", f"1-{LAST - 1}")
    assert (healthy.code, healthy.faults, blind_spots(healthy)) == (0, [], [])
    assert healthy.rows["pairs"] == (1 + len(family.faults)) * (len(PROMPT) + 1) + len(PROMPT)
    assert healthy.rows.keys() >= family.checks

    for fault, places in family.faults.items():
        place = places[level != "light"]
        found = report(tap, "--req", fault.req).first("kind", "step", "checkpoint", "layer")
        assert found == ("pair_split", LAST, place, int(place[1]))
    assert {fault["req"].rpartition("-")[0] for fault in report(tap).faults} == {fault.req for fault in family.faults}


@pytest.mark.parametrize("model", FAMILIES)
def test_two_ranks_in_bfloat16_are_clean(record, tap, report, model):
    record(model, twins("twin-b"), "deep", engine=RAW | {"tensor_parallel_size": 2, "dtype": "bfloat16"})
    result = report(tap)
    assert (result.code, result.faults, blind_spots(result)) == (0, [], [])
    assert result.rows["ranks"] == 3 * (len(PROMPT) + 2) - 1


@pytest.mark.parametrize("model", ["mamba", "gdn", "kda"])
def test_recurrent_states_among_drafts(record, tap, report, model):
    """With this many blocks, a token's slot is also some block's number, and must not be taken for it."""
    drafts = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    engine = {"speculative_config": drafts, "enable_prefix_caching": model != "kda", "num_gpu_blocks_override": 200}
    requests = [Request(name, [5, 6] * 4, {"max_tokens": 3, "logprobs": None}) for name in "ab"]
    record(model, requests, "ops", engine=engine)
    result = report(tap)
    assert (result.code, [spot for spot in blind_spots(result) if "idx.kv" not in spot]) == (0, [])
    assert all("within rounding" in finding["message"] for finding in result.findings)
    assert result.rows["positions"] > result.rows["fed"]  # some drafts were rejected
    assert result.rows["state"] >= 2


def test_an_unknown_layer_type_is_named(record, tap, report):
    rename = """
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
MambaMixer2.__name__ = "NovelMixer"
"""
    record("mamba", twins(tokens=2), "deep", engine=RAW, setup=rename)
    assert blind_spots(report(tap)) == ["L0: the cache and op of a NovelMixer layer are not read"]
    assert [name for name in checkpoints(tap) if "L0" in name] == [f"L0.{p}" for p in Kind("", "").parts("deep", False)]


def test_glm5next_gives_transformers_tokens(engines):
    from fixtures import models

    expected = models.build("kda").generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=LAST)
    assert untapped(engines, "kda").tokens["twin-a"] == expected[0, -LAST:].tolist()


@pytest.mark.parametrize(("dtype", "parts"), [("fp8", ["L1.kv"]), ("fp8_ds_mla", ["L1.kv", "L1.kv.scale"])])
def test_glm5next_s_quantized_caches(record, tap, report, dtype, parts):
    fault = Fault("bit_flip", "victim", LAST, layer=1, pos=2, index=77)
    engine = RAW | {"kv_cache_dtype": dtype, "dtype": "bfloat16"}
    record("kda", twins("twin-b", "victim"), engine=engine, faults=[fault])
    assert [name for name in checkpoints(tap) if name.startswith("L1.kv")] == parts
    healthy = report(tap, "--steps", f"1-{LAST - 1}")
    assert (healthy.code, blind_spots(healthy), "cache" in healthy.rows) == (0, [], True)
    assert report(tap, "--req", "victim").first("kind", "checkpoint", "pos") == ("kv_changed", "L1.kv", 2)


def test_glm5next_s_ledger(record, tap, report):
    """Its indexer chooses 8 of 10 to 12 tokens here. One row is planned too short, and one state is replaced."""
    plan = """
from fixtures.rig.sparse_mla import SparseMLABuilder
lengths = SparseMLABuilder._kv_lens_host
def short(builder, batch):
    rows, planned, exact = lengths(builder, batch)
    planned = planned.clone()
    planned[(batch.seq_lens == 12).nonzero()] = 7
    return rows, planned, exact
SparseMLABuilder._kv_lens_host = short
"""
    prompts = {"planned": PROMPT, "replaced": [1, 2, 3], "donor": [4, 5, 6], "fine": PROMPT[1:]}
    requests = [Request(name, prompt, {"max_tokens": LAST}) for name, prompt in prompts.items()]
    faults = [Fault("overwritten_state", "replaced", LAST, index=1, other="donor")]
    record("kda", requests, engine=RAW, config={"index_topk": 8}, faults=faults, between={0: plan})
    where = ("kind", "layer", "pos")
    assert report(tap, "--req", "planned").first(*where) == ("plan_mismatch", 1, 11)
    assert report(tap, "--req", "replaced").first(*where, "checkpoint") == ("state_changed", 0, 4, "L0.state")
    assert (report(tap, "--req", "fine").code, report(tap).rows["plan"]) == (0, 25 + 2 * 4)


def test_glm5next_s_specialized_decode(record, tap, report):
    """It never calls a layer's `forward`, and leaves the blocks' outputs unreduced."""
    fault = negated(1, "self_attn.o_proj")
    options = {"engine": RAW | {"tensor_parallel_size": 2, "dtype": "bfloat16"}, "faults": [fault]}
    setup = "from fixtures.rig import specialized; specialized.enable()"
    record("kda", twins("twin-b", "victim"), "deep", setup=setup, **options)
    assert report(tap, "--steps", f"1-{LAST - 1}").code == 0
    result = report(tap)
    assert result.first("kind", "step", "checkpoint") == ("pair_split", LAST, "L1.hc.streams")
    said, missed = blind_spots(result)
    assert '"decode_backend": "stock"' in said
    assert missed == "L0.attn.out, L0.mlp.out and L1.attn.out: not taken in 1 of 3 steps"


def test_gpu_only_hooks_fit_the_installed_vllm(record):
    check = "from tests.hooks.vllm import gpu_hooks; gpu_hooks.check(llm)"
    assert "the seams fit" in record("kda", [], between={0: check}).log
