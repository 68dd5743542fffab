"""A connector's loads, on a stream of their own, overtake whatever the tap has queued on the compute stream."""

import json

import pytest

from fixtures.script import around, play
from tests.hooks.vllm.scripts import connector, faults_of, ids

pytestmark = pytest.mark.vllm

LOADER = {"kv_connector": "AsyncLoader", "kv_connector_module_path": "tests.hooks.vllm.async_loader"}
ENGINE = {"async_scheduling": True, "max_num_seqs": 2, "kv_transfer_config": LOADER | {"kv_role": "kv_consumer"}}
FREED = "were freed before they were re-checked"


def serve(stage):
    """`short` ends by length, so one step runs without it before its blocks go to the load."""
    stage.send("long", ids(0, 40), 12)
    stage.send("short", ids(1, 40), 3)
    stage.step(3)
    if stage.broken:
        stage.runner.kv_caches[1][stage.runner.block_tables.block_tables[0].gpu[stage.req_index("long"), 0]] += 1
    stage.step(1)
    stage.send("remote", ids(2, 40), 3)
    stage.step()


def overtake(stage):
    """Each load lands before the step ahead of its own, which a GPU may still be running. A rehearsal shows where."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    plan, steps = stage.folder.parent / "loads.json", []
    loads = json.loads(plan.read_text()) if plan.exists() else []

    @around(CPUWorker, "execute_model")
    def _(execute, worker, scheduled):
        if scheduled.kv_connector_metadata is not None:
            steps.append([block for blocks in scheduled.kv_connector_metadata.blocks.values() for block in blocks])
            for blocks in loads[len(steps) : len(steps) + 1]:
                for cache in worker.model_runner.kv_caches:
                    cache[blocks] = 0.25
        return execute(worker, scheduled)

    yield
    serve(stage)
    plan.write_text(json.dumps(steps))


def test_a_load_that_overtakes_the_audits_is_no_fault_and_damage_still_is(engines, tmp_path, report):
    play(engines, overtake, "mistral", tmp_path / "rehearsal", False, engine=ENGINE, env={"VLLM_TAP": "0"})
    env = {"VLLM_TAP_AUDIT_MB": "all"}
    outputs = play(engines, overtake, "mistral", tmp_path / "run", True, engine=ENGINE, env=env)
    assert len(outputs["remote"]["tokens"]) == 3
    result = report(tmp_path / "run/tap")
    assert faults_of(result) == {("long", "kv_changed")}
    assert f"{2 * 42} rows {FREED}" in result.unchecked


def damage_after_the_last_step(stage):
    yield
    stage.send("victim", ids(0, 40), 2)
    stage.step()
    stage.runner.kv_caches[1][stage.runner.block_tables.block_tables[0].gpu[stage.req_index("victim"), 0]] += 1
    stage.send("next", ids(1, 40), 1)


def test_a_connector_that_waits_for_the_stream_keeps_the_final_audit(engines, tmp_path, report):
    engine = connector(tmp_path) | {"async_scheduling": False}
    play(engines, damage_after_the_last_step, "mistral", tmp_path, True, engine=engine)
    result = report(tmp_path / "tap")
    assert faults_of(result) == {("victim", "kv_changed")}
    assert FREED not in result.unchecked
