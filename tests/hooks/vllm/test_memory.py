"""vLLM gives up its cache between steps. On the rig, touching it then kills the engine, and it returns as garbage."""

import gc
import sys
import threading
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from fixtures.script import around, play
from tests.hooks.vllm.scripts import IN_ORDER, drafts, faults_of, ids

pytestmark = pytest.mark.vllm

SMALL = {"num_gpu_blocks_override": 64}
FREED = "were freed before they were re-checked"


def announce_ends(stage):
    """A server runs steps without tokens for this, even while it is paused."""
    core = stage.llm.llm_engine.engine_core.engine_core
    while core.scheduler.has_requests():
        core.step_fn()


def release(stage):
    stage.llm.sleep(level=0, mode="keep")
    stage.llm.release_kv_cache_memory()


def sleep_after_release(stage):
    release(stage)
    stage.llm.sleep(level=1, mode="keep")


def wake_only_the_weights(stage):
    stage.llm.sleep(level=2, mode="keep")
    stage.llm.wake_up(tags=["weights"])
    stage.llm.collective_rpc("reload_weights")


def lend_to_an_update(stage):
    """Through vLLM's own loan, which finds no free memory."""
    from vllm.v1.worker import extensible_kv_cache

    backend = stage.worker.sleep_mode_backend
    extensible_kv_cache.current_platform.free_device_memory = lambda: 0
    extensible_kv_cache.torch.accelerator.memory_reserved = lambda: 0
    extensible_kv_cache.torch.accelerator.memory_allocated = lambda: 0
    lent = []
    stage.runner.extensible_kv_cache = SimpleNamespace(
        buffer=SimpleNamespace(physical_bytes=1),
        torch_memory_limit=None,
        release_physical=lambda: lent.append(backend.discard(("kv_cache",))),
        recommit=backend.resume,
    )
    stage.llm.llm_engine.engine_core.engine_core.pause_scheduler("keep")
    stage.worker.set_kv_cache_reclaimable(True)
    stage.llm.collective_rpc("reload_weights")
    stage.runner.extensible_kv_cache = None
    assert lent


def call_an_extension(stage):
    stage.llm.collective_rpc("give_up_memory")
    stage.llm.reset_prefix_cache(reset_running_requests=True)
    stage.llm.llm_engine.engine_core.engine_core.pause_scheduler("keep", clear_cache=False)


def call_the_allocator(stage):
    stage.allocator.discard(("kv_cache",))
    stage.llm.reset_prefix_cache(reset_running_requests=True)
    stage.llm.llm_engine.engine_core.engine_core.pause_scheduler("keep", clear_cache=False)


WAYS = (release, sleep_after_release, lend_to_an_update, wake_only_the_weights, call_an_extension, call_the_allocator)


def extend_the_worker(stage):
    """With a method whose name the tap cannot know, and with vLLM's allocator on the rig's memory."""
    sys.modules["vllm.cumem_allocator"] = Mock()  # this and the next need CUDA's driver
    sys.modules["vllm.distributed.device_communicators.cuda_wrapper"] = Mock()
    from vllm.device_allocator.cumem import CuMemAllocator
    from vllm.v1.worker.cpu_worker import CPUWorker

    @around(CPUWorker, "init_device")
    def _(init_device, worker):
        stage.worker = worker
        init_device(worker)

    CPUWorker.give_up_memory = lambda worker: worker.sleep_mode_backend.discard(("kv_cache",))
    CuMemAllocator.discard = lambda _, tags: stage.worker.sleep_mode_backend.discard(tags)
    stage.allocator = CuMemAllocator.instance = CuMemAllocator()


def start_two(stage, name, seed=0):
    stage.send(f"{name}-aborted", ids(2 * seed, 40), 6)
    stage.send(name, ids(2 * seed + 1, 40), 5)
    stage.step(2)


def every_way(stage):
    extend_the_worker(stage)
    yield
    for seed, way in enumerate(WAYS):
        if way is lend_to_an_update and not hasattr(stage.worker, "set_kv_cache_reclaimable"):  # vLLM 0.32
            continue
        start_two(stage, way.__name__, seed)
        way(stage)
        stage.llm.llm_engine.abort_request([f"{way.__name__}-aborted"])
        announce_ends(stage)
        stage.worker.sleep_mode_backend.resume()
        stage.llm.wake_up()
        stage.step()
    start_two(stage, "at_shutdown", 9)
    release(stage)
    stage.llm.llm_engine.abort_request(["at_shutdown", "at_shutdown-aborted"])


@pytest.mark.parametrize("model", ["mistral", "gdn"])
def test_every_way_to_give_up_the_cache(engines, tmp_path, report, model):
    outputs = play(engines, every_way, model, tmp_path, False, engine=IN_ORDER | SMALL)
    assert [len(outputs[way.__name__]["tokens"]) for way in WAYS if way.__name__ in outputs] in ([5] * 6, [5] * 5)
    result = report(tmp_path / "tap")
    assert (result.code, result.faults) == (0, [])
    assert FREED not in result.unchecked


def damage(stage, name):
    block = stage.runner.block_tables.block_tables[0].gpu[stage.req_index(name), 0]
    stage.runner.kv_caches[1][block] += 1


def damage_around_a_release(stage):
    """Before it, in a request that never runs again. After it, by a prefix cache that was not emptied."""
    yield
    stage.send("before", ids(0, 40), 2)
    stage.step()
    damage(stage, "before")
    stage.llm.sleep(level=1)
    stage.llm.wake_up()
    stage.send("writer", ids(1, 70), 2)
    stage.step()
    stage.llm.collective_rpc("discard", args=(("kv_cache",),))
    stage.llm.collective_rpc("wake_up")
    stage.send("reader", ids(1, 70), 2)


def test_damage_before_and_after_a_release_is_found(engines, tmp_path, report):
    play(engines, damage_around_a_release, "mistral", tmp_path, True, engine=IN_ORDER | SMALL)
    changed = {req for req, kind in faults_of(report(tmp_path / "tap")) if kind == "kv_changed"}
    assert changed == {"before", "reader"}


def release_twice(stage):
    yield
    start_two(stage, "over_the_budget")
    release(stage)
    stage.llm.wake_up()
    stage.llm.llm_engine.abort_request(["over_the_budget", "over_the_budget-aborted"])
    start_two(stage, "from_another_thread", 1)
    (thread := threading.Thread(target=release, args=(stage,))).start()
    thread.join()
    stage.llm.llm_engine.abort_request(["from_another_thread", "from_another_thread-aborted"])


def test_rows_that_a_release_takes_unread_are_counted(engines, tmp_path, report):
    four_rows = {"VLLM_TAP_AUDIT_MB": str(4 * 2048 / 2**20)}
    play(engines, release_twice, "mistral", tmp_path, False, engine=IN_ORDER | SMALL, env=four_rows)
    result = report(tmp_path / "tap")
    assert result.faults == []
    assert f"{(2 * 41 - 8 * 4) + 2 * 41} rows {FREED}" in result.unchecked


def count_waits(stage):
    """On a GPU, a read that is still queued would outlive the memory."""
    from tapreport.tap import recorder

    yield
    waits = []
    recorder.copies_asynchronously = lambda device: True
    torch.accelerator.current_stream = lambda *device: Mock(synchronize=lambda: waits.append(device))
    start_two(stage, "served")
    stage.llm.collective_rpc("execute_dummy_batch")
    stage.llm.collective_rpc("check_health")
    stage.step(1)
    assert waits == []
    stage.llm.collective_rpc("discard", args=(("kv_cache",),))
    assert len(waits) == 1
    stage.llm.sleep(level=1, mode="keep")
    stage.llm.wake_up()
    assert len(waits) == 1


def test_only_the_first_call_after_a_step_waits_for_the_device(engines, tmp_path):
    assert play(engines, count_waits, "mistral", tmp_path, False, engine=IN_ORDER | SMALL | drafts(2))


def allocate_again(stage):
    yield
    start_two(stage, "old")
    stage.llm.reset_prefix_cache(reset_running_requests=True)
    old = weakref.ref(stage.runner.kv_caches[0].untyped_storage())
    worker = stage.llm.llm_engine.model_executor.driver_worker
    worker.initialize_from_config([stage.runner.kv_cache_config])
    gc.collect()
    assert old() is None
    stage.step(2)
    damage(stage, "old")


def test_a_cache_that_is_allocated_again_is_let_go_and_followed(engines, tmp_path, report):
    play(engines, allocate_again, "mistral", tmp_path, True, engine=IN_ORDER | SMALL)
    assert faults_of(report(tmp_path / "tap")) == {("old", "kv_changed")}


def touch_a_released_cache(stage):
    yield
    release(stage)
    stage.runner.kv_caches[1].sum()


def test_the_rig_faults_on_a_released_cache(engines, tmp_path):
    with pytest.raises(RuntimeError, match="the engine died"):
        play(engines, touch_a_released_cache, "mistral", tmp_path, False, engine=SMALL, env={"VLLM_TAP": "0"})
