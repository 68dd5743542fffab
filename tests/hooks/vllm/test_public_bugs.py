"""Bugs from public reports, rebuilt in real vLLM in bfloat16 at VLLM_TAP=1, each beside a healthy control."""

import re
from dataclasses import dataclass, field

import pytest

from fixtures.script import around, play, rewrite
from tests.hooks.vllm.scripts import IN_ORDER, LORA, SMOL, connector, drafts, edit_on_restore, ids, name_of

pytestmark = pytest.mark.vllm


@dataclass
class Bug:
    script: object
    kind: str
    layer: int | None = None  # it must lie between the finding's last good checkpoint and its own
    req: str | None = "victim"
    command: tuple = ()  # before the tap's folder
    model: str = "mistral"
    config: dict = field(default_factory=dict)
    engine: dict = field(default_factory=dict)


BUGS = []


def bug(*args, **fields):
    def add(script):
        BUGS.append(Bug(script, *args, **fields))
        return script

    return add


@pytest.fixture
def both(engines, tmp_path):
    """Plays a script healthy and broken, and returns the two taps."""

    def run(script, model="mistral", engine=(), **options):
        outputs = []
        for side in ("healthy", "broken"):
            own = {"dtype": "bfloat16", **(engine(tmp_path / side) if callable(engine) else dict(engine))}
            outputs.append(play(engines, script, model, tmp_path / side, side == "broken", engine=own, **options))
        assert outputs[0] != outputs[1], "the bug had no effect"
        return tmp_path / "healthy/tap", tmp_path / "broken/tap"

    return run


def crowd(stage, length=40, **params):
    stage.send("first", ids(1, 21))
    stage.send("victim", ids(2, length), **params)
    stage.send("last", ids(3, 35))


def resend(stage):
    """As the README tells a user to."""
    stage.step()
    sent = stage.outputs["victim"]
    stage.send("again", sent["prompt"], len(sent["tokens"]), logprobs=None)


HYBRID = {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "attention"]}
SHORT_CHUNKS = IN_ORDER | {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 12}


@bug("pair_split", 0, model="mamba", config=HYBRID, engine=SHORT_CHUNKS)
def one_token_first_chunk(stage):
    """vllm#32118: a first chunk of one token takes the decode kernel, which starts from the last tenant's state."""
    from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder as Builder

    if stage.broken:
        rewrite(Builder, "_compute_common_metadata", "seq_lens_cpu > query_lens_cpu", "seq_lens_cpu > 0")
    yield
    for i in range(2):
        stage.send(f"earlier{i}", ids(10 + i, 8), 2)
    stage.step()
    stage.send("filler", ids(1, 15), 2)
    stage.send("victim", ids(2, 6), 6)
    resend(stage)


@bug("kv_changed", 0, engine=connector)
def connector_axes(stage):
    """LMCache#4463: a connector restores pages with the head axis and the key/value axis exchanged."""
    if stage.broken:
        edit_on_restore(lambda _, rows: rows.unflatten(-1, (2, -1)).transpose(1, 2).flatten(2))
    yield
    stage.send("writer", ids(1, 64) + ids(2, 8), 4)
    stage.step()
    stage.send("victim", ids(1, 64) + ids(3, 8), 8)


@bug("sampler", engine=IN_ORDER)
def settings_race_sampled(stage):
    """vllm#25279: the host reuses a settings buffer too early, so a sampled request gets another's settings."""
    yield
    crowd(stage, temperature=0.7, top_k=5, top_p=0.8, seed=3)
    stage.step(4)
    states, index = stage.runner.sampler.sampling_states, stage.req_index("victim")
    for values in [(1.8, 256, 1.0)] * 2 * stage.broken + [(0.7, 5, 0.8)]:
        states.temperature.gpu[index], states.top_k.gpu[index], states.top_p.gpu[index] = values
        stage.step(1)


@bug("sampler")
def history_rows_left_out(stage):
    """vllm#5639: the penalties read another request's tokens."""
    from vllm.v1.worker.gpu.sample import penalties

    yield

    @around(penalties, "apply_penalties")
    def _(apply, *args):
        tables, own, other = [table.clone() for table in args[-2:]], *map(stage.req_index, ("victim", "last"))
        for table in tables if stage.broken and None not in (own, other) else ():
            table[own] = table[other]
        return apply(*args[:-2], *tables)

    crowd(stage, 80, repetition_penalty=2.0)


@bug("reference_mismatch", 0, None, ("reference",), "moe", {"num_hidden_layers": 4})
def one_scale_for_gate_and_up(stage):
    """TensorRT-LLM#14199: the experts' up projections take the gate's scale, and come out 1.25 times too large."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    @around(DefaultModelLoader, "get_all_weights")
    def _(read, *args, **kwargs):
        return ((name, w * 1.25 if stage.broken and ".up_proj" in name else w) for name, w in read(*args, **kwargs))

    yield
    crowd(stage)


@bug("weights_unchanged", req=None)
def adapter_never_synced_sleep2(stage):
    """verl#7495: each sync sends the frozen base weights, with a level 2 sleep in between."""
    yield
    for turn in range(3):
        stage.llm.collective_rpc("sleep", args=(2,))
        stage.llm.collective_rpc("wake_up")
        stage.runner.model.load_weights(stage.weights(0 if stage.broken else 0.05 * turn))
        stage.send(f"rollout{turn}", ids(turn, 20), 6)
        stage.step()


@bug("logprob_mismatch", engine={"logprobs_mode": "processed_logprobs"})
def untempered_logprobs(stage):
    """trl#4159: the engine returns logprobs from before the temperature."""
    yield
    if stage.broken:
        stage.runner.sampler.logprobs_mode = "raw_logprobs"
    crowd(stage, temperature=0.7, seed=3)


@bug("wrong_adapter", engine=LORA | IN_ORDER)
def lora_slots_reassigned(stage):
    """vllm#47725: loading an adapter moves the running ones, and the map from tokens to slots is not rebuilt."""
    from vllm.lora.model_manager import LoRAModelManager

    if stage.broken:
        rewrite(LoRAModelManager, "set_adapter_mapping", " or self._last_slot_layout != slot_layout", "")
    yield
    stage.send("victim", ids(1, 20), 12, stage.adapter("one", 1, 1))
    stage.send("victim-b", ids(2, 20), 12, stage.adapter("two", 2, 2))
    stage.step(4)
    stage.llm.llm_engine.add_lora(stage.adapter("three", 3, 3))


FEW_PAGES = {"block_size": 16, "enable_prefix_caching": False, "max_model_len": 64, "num_gpu_blocks_override": 8}


@bug("slot_shared", config={"sliding_window": 16}, engine=drafts(6) | FEW_PAGES | {"async_scheduling": True})
def window_page_freed_early(stage):
    """vllm#47728: pages behind the window are freed as if drafts in flight were accepted, and then read again."""
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    if stage.broken:
        rewrite(KVCacheManager, "allocate_slots", " - request.num_in_flight_tokens", "")
    yield
    stage.send("victim", ids(2, 22), 14)
    stage.step(4)
    for i in range(6):
        stage.send(f"newcomer{i}", ids(10 + i, 14), 1)
        stage.step(1)


@bug("sampler", engine=IN_ORDER)
def allowed_ids_inherited(stage):
    """vllm#43894: a greedy request with no mask inherits the allowed token ids of its row's last tenant."""
    from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState

    if stage.broken:
        rewrite(LogitBiasState, "add_request", "self.num_allowed_token_ids.np[req_idx] = 0", "pass")
    yield
    stage.send("neighbour", ids(1, 20), 14, allowed_token_ids=list(range(100)))
    stage.send("earlier", ids(3, 20), 2, allowed_token_ids=[7])
    stage.step(3)
    stage.send("victim", ids(2, 20), 10)


def read_first_requests_page(stage, prompts, tokens, after):
    """vllm#55227: for two steps the batch is taken to share a prefix, and all attend to the first one's page."""
    for name, prompt in zip(("first", "victim"), prompts, strict=True):
        stage.send(name, prompt, tokens, logprobs=None)
    stage.step(after)
    sound, page = stage.attention._attend, stage.runner.block_tables.block_tables[0].gpu[stage.req_index("first"), 0]

    @around(stage.attention, "_attend")
    def _(attend, self, query, cache, blocks, length):
        blocks = blocks.clone()
        blocks[0] = page if stage.broken else blocks[0]
        return attend(self, query, cache, blocks, length)

    stage.step(2)
    stage.attention._attend = sound
    resend(stage)


@bug("pair_split", 0, engine=IN_ORDER)
def cascade_reads_first_requests_page(stage):
    yield
    read_first_requests_page(stage, [ids(1, 40), ids(2, 40)], 12, 4)


@bug("pair_split", 0, engine=IN_ORDER | LORA)
def cascade_on_a_server_with_an_adapter(stage):
    yield
    stage.llm.llm_engine.add_lora(stage.adapter("unused", 1, 1))
    read_first_requests_page(stage, [ids(1, 40), ids(2, 40)], 12, 4)


@bug("pair_split", 0, model=SMOL, engine=IN_ORDER | {"block_size": 16, "num_gpu_blocks_override": 64})
def smollm_cascade(stage):
    """The victim's answer begins with its own dog's name, and goes on with the other request's."""
    yield
    story = "The old dog is called {}, and he sleeps by the fire all day long. If you forget, the old dog is called"
    prompts = [stage.llm.get_tokenizer().encode(story.format(name)) for name in ("Bramblewick", "Biscuitface")]
    read_first_requests_page(stage, prompts, 8, 1)


@bug("pair_split", 0, config={"sliding_window": 32})
def decode_ignores_window(stage):
    """vllm#23969: decode reads every page that has not been freed. The output is sent again, as `probe` does."""
    yield

    @around(stage.attention, "_attend")
    def _(attend, self, query, cache, blocks, length):
        window, page = self.sliding_window, cache.shape[2]
        if stage.broken and len(query) == 1:
            self.sliding_window = length - 1 - max(length - 1 - window[0], 0) // page * page, 0
        result, self.sliding_window = attend(self, query, cache, blocks, length), window
        return result

    stage.send("victim", ids(2, 40), 16)
    stage.step()
    stage.send("replay", ids(2, 40) + stage.outputs["victim"]["tokens"], 1, salt="fresh")


def layer_of(checkpoint):
    return int(re.match(r"L(\d+)", checkpoint)[1]) if checkpoint else 0


@pytest.mark.parametrize("each", BUGS, ids=lambda each: each.script.__name__)
def test_it_is_found_and_its_control_is_clean(both, report, each):
    taps = both(each.script, each.model, each.engine, config=each.config)
    healthy, broken = (report(*each.command, tap) for tap in taps)
    assert healthy.code == 0, healthy.findings
    first = broken.findings[0]
    assert (broken.code, first["kind"]) == (1, each.kind), first
    assert each.req is None or any(each.req in (first[key] or "") for key in ("req", "other_req"))
    assert each.layer is None or layer_of(first["last_good"]) <= each.layer <= first["layer"] <= each.layer + 1


def cache_outlives_weights(stage):
    """NeMo-RL#4018: the prefix cache is not reset after a weight update. vLLM allows that, so it is no fault."""
    yield
    stage.send("writer", ids(1, 64) + ids(2, 8), 4)
    stage.step()
    stage.runner.model.load_weights(stage.weights(0.1))
    assert stage.broken or stage.llm.reset_prefix_cache()
    stage.send("victim", ids(1, 64) + ids(3, 8), 8)


def test_requests_served_from_older_weights_are_counted_in_the_headline(both, cli, report):
    healthy, broken = both(cache_outlives_weights)
    counted = "1 request was served from blocks older than a weight update"
    assert [counted in cli(tap).out.splitlines()[0] for tap in (healthy, broken)] == [False, True]
    assert [name_of(note["req"]) for note in report(broken).findings if note["kind"] == "old_weights_prefix"] == [
        "victim"
    ]


def prompt_tokenised_again(stage):
    """sglang#26555: the front end decodes the client's ids and encodes the text again, which merges two of them."""
    yield
    stage.send("victim", [5, 6, 7, 8] if stage.broken else [5, 6, 70, 71, 8], 4)


def test_what_happens_before_the_worker_is_said_to_go_unseen(engines, tmp_path, report):
    play(engines, prompt_tokenised_again, "mistral", tmp_path, True)
    result = report(tmp_path / "tap")
    assert (result.code, "tokenising and detokenising went unseen" in result.unchecked) == (0, True)
