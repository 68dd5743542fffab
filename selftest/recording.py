"""Drives the real recorder and writer with the calls that the vLLM adapter makes, in the same order."""

import fcntl
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from tapreport.tap.format.records import Checkpoint, Coordinates, Header, NewRequest
from tapreport.tap.format.types import Flags, Ints
from tapreport.tap.messages.block_tables import Blocks
from tapreport.tap.recorder import CacheGroup, Gather, Limits, Recorder, prepare_folder
from tapreport.tap.settings import Settings, read_settings

FINAL, LOGITS = Checkpoint("final"), Checkpoint("logits", masked=True)
WRITER_LOG = "writer.log"
_log = logging.getLogger("tapreport.selftest")


@dataclass(frozen=True)
class Schedule:
    """The host's view of a step."""

    reqs: list[str]
    num_scheduled_tokens: Ints
    num_computed_tokens: Ints
    num_logits: Ints
    is_prefilling: Flags
    num_tokens_after_padding: int
    finished: list[str] = field(default_factory=list)
    admitted: list[tuple[NewRequest, Blocks]] = field(default_factory=list)
    appended: list[tuple[str, Blocks]] = field(default_factory=list)


@dataclass(frozen=True)
class DeviceInputs:
    """The device's view of it."""

    input_ids: Tensor
    positions: Tensor
    seq_lens: Tensor
    num_computed_tokens: Gather
    block_tables: Sequence[Tensor]
    slot_mappings: dict[int, Tensor]


def settings_for(level: str, folder: Path) -> Settings:
    """A GPU's defaults, whatever the device."""
    audit_mb = Settings().audit_bytes("cuda") >> 20
    variables = {"VLLM_TAP": level, "VLLM_TAP_DIR": str(prepare_folder(folder)), "VLLM_TAP_AUDIT_MB": str(audit_mb)}
    if (settings := read_settings(variables)) is None:
        raise ValueError(f"level {level!r} records nothing")
    return settings


class RecorderDriver:
    """One recorder's life. Unlike an adapter, it lets errors through. Call it in inference mode, and close it."""

    def __init__(
        self, settings: Settings, model: str, checkpoints: list[Checkpoint], limits: Limits, device: torch.device
    ) -> None:
        self._header = Header(
            run="selftest",
            started=time.time(),
            rank=0,
            coords=Coordinates(0, 0, 0),
            sizes=Coordinates(1, 1, 1),
            level=settings.level_name,
            model=model,
            dtype="bfloat16",
            device=device.type,
            checkpoints=[*checkpoints, FINAL, LOGITS],
            engine={"name": "selftest", "logprobs_mode": "raw_logprobs"},
            settings=settings.describe(),
        )
        self._writer_log = settings.folder / WRITER_LOG
        self.recorder = Recorder(settings, self._header, limits, device, _log)

    def warm_up(self, caches: dict[int, CacheGroup]) -> None:
        self.recorder.bind_caches(caches, shared_pool=True)
        self.recorder.warm_up({torch.bfloat16, torch.float32})

    def arm(self) -> None:
        """The writer's alerts go to a file: they are about planted faults, and would frighten the user."""
        try:
            with _stderr_to(self._writer_log):
                self.recorder.arm(self._header)
        except RuntimeError as error:
            said = self._writer_log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"{error}: {said}") from error

    def before_forward(self, schedule: Schedule, inputs: DeviceInputs) -> None:
        recorder = self.recorder
        recorder.finish_requests(schedule.finished)
        recorder.begin_step()
        for request, _ in schedule.admitted:
            recorder.add_request(request)
        for request, blocks in schedule.admitted:
            recorder.update_blocks(request.req, [list(ids) for ids in blocks], num_computed_tokens=request.cached)
        for req, blocks in schedule.appended:
            recorder.update_blocks(req, [list(ids) for ids in blocks])
        recorder.copy_blocks(())
        recorder.record_batch(
            list(schedule.reqs),
            num_scheduled_tokens=schedule.num_scheduled_tokens.copy(),
            num_computed_tokens=schedule.num_computed_tokens.copy(),
            num_logits=schedule.num_logits.copy(),
            is_prefilling=schedule.is_prefilling.copy(),
            num_tokens_after_padding=schedule.num_tokens_after_padding,
        )
        recorder.record_block_tables(inputs.block_tables, inputs.seq_lens)

    def after_forward(self, inputs: DeviceInputs, hidden_states: Tensor) -> None:
        self.recorder.record_inputs(
            input_ids=inputs.input_ids,
            positions=inputs.positions,
            seq_lens=inputs.seq_lens,
            num_computed_tokens=inputs.num_computed_tokens,
        )
        self.recorder.record_cache_writes(inputs.slot_mappings)
        self.recorder.record_checkpoint(FINAL.name, hidden_states)

    def after_sampling(
        self, logits: Tensor, processed: Tensor, sampled: Tensor, logprobs: Tensor, num_sampled: Tensor
    ) -> None:
        """`sampled` is [requests, 1]. The first column of `logprobs` is the sampled token's."""
        self.recorder.record_logits(LOGITS.name, logits)
        self.recorder.record_processed_logits(processed)
        self.recorder.record_logprobs(sampled, logprobs[:, 0])
        self.recorder.record_sampled(sampled, num_sampled)
        self.recorder.end_step()


@contextmanager
def _stderr_to(path: Path) -> Iterator[None]:
    """For the processes that start meanwhile. The file stays locked until they end."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            os.dup2(file.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
