"""Follows each step through vLLM's V2 model runner. Nothing here reads a device tensor on the host."""

from typing import Any

import numpy as np
from torch import Tensor

from tapreport.hooks.common import op
from tapreport.hooks.common.patch import watch
from tapreport.hooks.common.points import HookPlan
from tapreport.tap.format.records import LOST_AUDIT, LOST_LEDGER, LOST_STEP, Checkpoint, Uncovered
from tapreport.tap.recorder import Gather, Recorder

from . import compat
from .kv_cache import KVCaches
from .lora import LoraTap
from .requests import RequestReader

FINAL = Checkpoint("final")
LOGITS = Checkpoint("logits", masked=True)


def output_points(runner: Any) -> HookPlan:
    if not runner.is_last_pp_rank:
        return HookPlan()
    if not _sees_all_logits(runner):
        return HookPlan([FINAL], uncovered=[Uncovered(LOGITS.name, "batch-sharded sampling splits them by request")])
    return HookPlan([FINAL, LOGITS])


def is_traffic(scheduled: Any) -> bool:
    """Whether the scheduler made this step. Those that vLLM makes up, for warm-ups and dummy runs, lack this set."""
    return scheduled.preempted_req_ids is not None


def _sees_all_logits(runner: Any) -> bool:
    return runner.is_last_pp_rank and getattr(runner, "batch_sharder", None) is None


def _lengths(bounds: Any) -> Any:
    return np.subtract(bounds[1:], bounds[:-1], dtype=np.int64)


class RunnerTap:
    def __init__(self, runner: Any, recorder: Recorder, points: HookPlan, caches: KVCaches) -> None:
        self._runner, self._recorder, self._points, self._caches = runner, recorder, points, caches
        self._requests = RequestReader(runner)
        self._in_real_step = False
        guarded = recorder.guarded
        self._end_step = guarded(LOST_STEP, recorder.end_step)
        self._unbind_if_moved = guarded(LOST_AUDIT, caches.unbind_if_moved, in_step=False)
        self._bind_caches = guarded(LOST_AUDIT, caches.bind, in_step=False)
        self._record_cache_writes = guarded("the cache rows", caches.record_writes)
        self._record_final = guarded("the final hidden state", recorder.record_checkpoint)
        self._lora = LoraTap(runner, recorder) if runner.lora_config else None
        self._record_lora_slots = self._lora and guarded("the LoRA slots", self._lora.record_slots)
        self._after_forward_hooks = [guarded("a layer's checkpoints", hook) for hook in points.after_forward]
        watch(
            runner,
            "execute_model",
            before=guarded(LOST_STEP, self._enter, in_step=False),
            after=guarded(LOST_STEP, self._after_forward),
            failed=guarded(LOST_STEP, self._engine_failed, in_step=False),
        )
        watch(runner, "sample_tokens", failed=guarded(LOST_STEP, self._engine_failed, in_step=False))
        watch(runner, "add_requests", after=guarded("a request's tokens", self._add_requests, in_step=False))
        watch(runner, "update_requests", after=guarded(LOST_LEDGER, self._update_blocks, in_step=False))
        watch(runner, "prepare_inputs", after=guarded(LOST_STEP, self._record_batch, in_step=False))
        watch(runner.model_state, "prepare_attn", before=guarded("the recurrent states", self._before_forward))
        watch(runner, "postprocess_sampled", before=guarded(LOST_STEP, self._sampled))
        if _sees_all_logits(runner):
            compat.watch_logits(runner, guarded("the logits", self._logits))
            watch(runner, "sample", after=guarded("the logprobs", self._logprobs))
            if hasattr(runner.sampler, "apply_sampling_params"):
                watch(runner.sampler, "apply_sampling_params", after=guarded("the best logits", self._processed))

    def _enter(self, scheduled: Any, intermediate_tensors: Any = None, dummy_run: bool = False, **_: Any) -> None:
        """The step may zero and reuse the blocks of requests that have ended, so they are finished first."""
        op.direct_to(self._recorder)
        self._end_step()  # one that was never sampled
        self._in_real_step = is_traffic(scheduled) and scheduled.total_num_scheduled_tokens > 0
        if is_traffic(scheduled):
            self._unbind_if_moved()
            self._recorder.finish_requests(sorted({*scheduled.finished_req_ids, *scheduled.preempted_req_ids}))
        elif not dummy_run:  # a warm-up's requests write to blocks of its own choice
            self._recorder.pause_cache_reads(audit=False)
        if self._in_real_step:
            if not self._caches.is_bound:
                self._bind_caches()
            if self._lora:
                self._lora.before_step()
            self._recorder.begin_step()

    def _add_requests(self, _: None, scheduled: Any) -> None:
        for new in scheduled.scheduled_new_reqs if is_traffic(scheduled) else ():
            self._recorder.add_request(self._requests.describe(new), new.prompt_embeds, self._requests.whole_prompt)

    def _update_blocks(self, _: None, scheduled: Any) -> None:
        """The lists are copied: an in-process scheduler goes on changing its own."""
        if not is_traffic(scheduled):
            return
        for new in scheduled.scheduled_new_reqs:
            blocks = [list(ids) for ids in new.block_ids]
            self._recorder.update_blocks(new.req_id, blocks, num_computed_tokens=new.num_computed_tokens)
        running = scheduled.scheduled_cached_reqs
        for req, more in zip(running.req_ids, running.new_block_ids, strict=True):
            if more is not None:
                self._recorder.update_blocks(req, [list(ids) for ids in more])
        self._recorder.copy_blocks(getattr(scheduled, "kv_cache_block_copies", None) or ())

    def _record_batch(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        if not self._in_real_step:
            return
        self._recorder.record_batch(
            list(batch.req_ids),
            num_scheduled_tokens=_lengths(batch.query_start_loc_np[: batch.num_reqs + 1]),
            num_computed_tokens=batch.num_computed_tokens_np.astype(np.int64),
            num_logits=_lengths(batch.cu_num_logits_np),
            is_prefilling=batch.is_prefilling_np.copy(),
            num_tokens_after_padding=batch.num_tokens_after_padding,
        )
        for prepare in self._points.before_forward:
            prepare()

    def _before_forward(self, batch: Any, graph_mode: Any, block_tables: Any, *args: Any, **kwargs: Any) -> None:
        """By now, recurrent states have been moved to the blocks that the step will use."""
        accepted = None
        if self._caches.has_recurrent_states and self._runner.decode_query_len > 1:
            accepted = Gather(self._runner.model_state.num_accepted_tokens_gpu, batch.idx_mapping)
        self._recorder.record_block_tables(block_tables, batch.seq_lens, accepted)

    def _after_forward(self, *args: Any, **kwargs: Any) -> None:
        runner, recorder = self._runner, self._recorder
        state = runner.execute_model_state
        batch = state.input_batch
        recorder.record_inputs(
            input_ids=batch.input_ids,
            positions=batch.positions,
            seq_lens=batch.seq_lens,
            num_computed_tokens=Gather(runner.req_states.num_computed_tokens.gpu, batch.idx_mapping),
        )
        self._record_cache_writes(state.slot_mappings_by_layer, state.attn_metadata)
        if self._record_lora_slots:
            self._record_lora_slots()
        for hook in self._after_forward_hooks:
            hook(recorder, state.attn_metadata)
        if runner.is_last_pp_rank:
            self._record_final(FINAL.name, state.hidden_states)
        else:
            recorder.end_step()

    def _engine_failed(self, error: Exception) -> None:
        if self._in_real_step:
            self._recorder.engine_failed(error)

    def _logits(self, logits: Tensor, *args: Any, **kwargs: Any) -> None:
        self._recorder.record_logits(LOGITS.name, logits)  # now, as masks will edit them in place

    def _processed(self, logits: Tensor, *args: Any, **kwargs: Any) -> None:
        self._recorder.record_processed_logits(logits)

    def _logprobs(self, result: Any, *args: Any, **kwargs: Any) -> None:
        """The first column of the returned logprobs is the sampled token's."""
        returned = result[0].logprobs_tensors
        self._recorder.record_logprobs(result[0].sampled_token_ids, returned and returned.logprobs[:, 0])

    def _sampled(self, idx_mapping: Tensor, sampled_tokens: Tensor, num_sampled: Tensor, *args: Any, **_: Any) -> None:
        """These are the tokens that go to the client and into the next step."""
        self._recorder.record_sampled(sampled_tokens, num_sampled)
        self._recorder.end_step()
