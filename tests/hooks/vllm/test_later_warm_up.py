"""vLLM makes up steps of its own while it serves, as elastic EP does when it scales."""

import json

import pytest

from fixtures.script import play
from tests.hooks.vllm.scripts import IN_ORDER, faults_of, ids

pytestmark = pytest.mark.vllm


def scale(stage):
    """As `ElasticEPScalingExecutor.warm_and_capture`, then as a caller that goes past the worker's methods."""
    from vllm.v1.worker.gpu.eplb_utils import preserve_serving_state
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    yield
    worker, runner = stage.llm.llm_engine.model_executor.driver_worker.worker, stage.runner
    worker.vllm_config.kernel_config.enable_jit_warmup = True
    stage.send("before", ids(0, 40), 2)
    stage.step()
    with preserve_serving_state(runner):
        runner._dummy_run(8, is_profile=True, skip_eplb=True)
        worker.compile_or_warm_up_model()
    stage.send("between", ids(0, 40), 3)
    stage.step(1)
    worker.execute_dummy_batch()
    stage.step()
    stage.llm.reset_prefix_cache()
    runner._remove_request(*runner.req_states.req_id_to_index)
    warmup_kernels(runner, worker.execute_model, worker.sample_tokens)  # its requests write to real blocks
    stage.send("after", ids(0, 40), 3)
    stage.step(1)
    if stage.broken:
        runner.kv_caches[1][runner.block_tables.block_tables[0].gpu[stage.req_index("after"), 0]] += 1


@pytest.mark.parametrize(("level", "broken"), [("deep", False), ("light", True)])
def test_made_up_steps_are_not_traffic(engines, tmp_path, report, level, broken):
    play(engines, scale, "mistral", tmp_path, broken, engine=IN_ORDER | {"max_num_seqs": 2}, env={"VLLM_TAP": level})
    text = (tmp_path / "tap/tap-rank0.jsonl").read_text()
    assert "_warmup" not in text
    assert max(json.loads(line).get("step", 0) for line in text.splitlines()) == 2 + 3 + 3
    result = report(tmp_path / "tap")
    if broken:
        assert ("after", "kv_changed") in faults_of(result)
        assert {req for req, _ in faults_of(result)} <= {"after", "before", "between"}
    else:
        assert (result.code, result.faults, result.rows["prefix"]) == (0, [], 32)
        assert "42 rows were freed before they were re-checked" in result.unchecked
