"""Follows each step through vLLM's V2 model runner. Nothing here reads a device tensor on the host."""

from typing import Any

import numpy as np
from torch import Tensor

from ..tap.record import LOST_AUDIT, LOST_STEP, Checkpoint, Uncovered
from ..tap.recorder import Recorder
from ..tap.rows import Batch
from . import op, versions
from .arrivals import Arrivals
from .caches import Caches
from .points import Points
from .seams import watch

FINAL = Checkpoint("final")
LOGITS = Checkpoint("logits", masked=True)


def output_points(runner: Any) -> Points:
    if not runner.is_last_pp_rank:
        return Points()
    if not _sees_all_logits(runner):
        return Points([FINAL], uncovered=[Uncovered(LOGITS.name, "batch-sharded sampling splits them by request")])
    return Points([FINAL, LOGITS])


def _sees_all_logits(runner: Any) -> bool:
    return runner.is_last_pp_rank and getattr(runner, "batch_sharder", None) is None


def _lengths(bounds: Any) -> Any:
    return np.subtract(bounds[1:], bounds[:-1], dtype=np.int64)


class RunnerTap:
    def __init__(self, runner: Any, recorder: Recorder, points: Points, caches: Caches) -> None:
        self._runner, self._recorder, self._points = runner, recorder, points
        self._capture = recorder.capture
        self._arrivals = Arrivals(runner)
        self._in_real_step = False
        guarded = recorder.guarded
        self._enter_caches = guarded(LOST_AUDIT, caches.enter, in_step=False)
        self._read_caches = guarded("the cache rows", caches.after_forward)
        self._take_final = guarded("the final hidden state", self._capture.take)
        self._after_forward_hooks = [guarded("a layer's checkpoints", hook) for hook in points.after_forward]
        watch(
            runner,
            "execute_model",
            before=guarded(LOST_STEP, self._enter, in_step=False),
            after=guarded(LOST_STEP, self._after_forward),
            failed=guarded(LOST_STEP, self._engine_failed, in_step=False),
        )
        watch(runner, "add_requests", after=guarded("a request's tokens", self._admit, in_step=False))
        watch(runner, "update_requests", after=guarded("the cache ledger", caches.scheduled, in_step=False))
        watch(runner.model_state, "prepare_attn", before=guarded("the recurrent states", caches.before_forward))
        watch(runner, "prepare_inputs", after=guarded(LOST_STEP, self._begin, in_step=False))
        watch(runner, "postprocess_sampled", before=guarded(LOST_STEP, self._sampled))
        if _sees_all_logits(runner):
            versions.watch_logits(runner, guarded("the logits", self._logits))
            if hasattr(runner.sampler, "apply_sampling_params"):
                watch(runner.sampler, "apply_sampling_params", after=guarded("the best logits", self._processed))

    def _enter(self, scheduled: Any, intermediate_tensors: Any = None, dummy_run: bool = False, **_: Any) -> None:
        op.direct_to(self._recorder)
        self._recorder.commit()  # a step that was never sampled
        self._in_real_step = not dummy_run and scheduled.total_num_scheduled_tokens > 0
        if not dummy_run:
            ended = sorted({*scheduled.finished_req_ids, *(scheduled.preempted_req_ids or ())})
            self._recorder.finish(ended)
            self._enter_caches(ended, self._in_real_step)
        if self._in_real_step:
            self._recorder.next_step()

    def _admit(self, _: None, scheduled: Any) -> None:
        for request in scheduled.scheduled_new_reqs:
            seat = self._runner.req_states.req_id_to_index[request.req_id]
            self._recorder.admit(seat, self._arrivals.describe(request))

    def _begin(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        if not self._in_real_step:
            return
        self._recorder.begin(
            Batch(
                reqs=list(batch.req_ids),
                seats=batch.idx_mapping_np.astype(np.int64),
                counts=_lengths(batch.query_start_loc_np[: batch.num_reqs + 1]),
                logit_counts=_lengths(batch.cu_num_logits_np),
                prefill=batch.is_prefilling_np.copy(),
                computed=batch.num_computed_tokens_np.astype(np.int64),
                padded_tokens=batch.num_tokens_after_padding,
            )
        )
        for prepare in self._points.before_forward:
            prepare()

    def _after_forward(self, *args: Any, **kwargs: Any) -> None:
        runner, capture = self._runner, self._capture
        state = runner.execute_model_state
        batch = state.input_batch
        capture.note("tokens", batch.input_ids)
        capture.note("positions", batch.positions)
        capture.note("seq_lens", batch.seq_lens)
        capture.note_picked("computed", runner.req_states.num_computed_tokens.gpu, batch.idx_mapping)
        self._read_caches(state.slot_mappings_by_layer)
        for hook in self._after_forward_hooks:
            hook(capture, state)
        if runner.is_last_pp_rank:
            self._take_final(FINAL.name, state.hidden_states)
        else:
            self._recorder.commit()

    def _engine_failed(self, error: Exception) -> None:
        if self._in_real_step:
            self._recorder.engine_failed(error)

    def _logits(self, logits: Tensor, *args: Any, **kwargs: Any) -> None:
        self._capture.take_logits(LOGITS.name, logits)  # now, as masks will edit them in place

    def _processed(self, logits: Tensor, *args: Any, **kwargs: Any) -> None:
        self._capture.note_top_logits(logits)

    def _sampled(self, idx_mapping: Tensor, sampled_tokens: Tensor, num_sampled: Tensor, *args: Any, **_: Any) -> None:
        """The last word on what was sampled: these go to the client and into the next step."""
        self._capture.note("sampled", sampled_tokens)
        self._capture.note("num_sampled", num_sampled)
        self._recorder.commit()
