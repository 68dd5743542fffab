"""The device's side of one step: tensors in, fingerprints and held vectors in fixed buffers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .channel import Channel, Parcel
from .fingerprint import fingerprint, upload
from .frame import TOP_LOGITS
from .prints import RAW, RAW_WORDS
from .record import Checkpoint
from .rows import Batch, Plan
from .settings import Settings

_MB = 1 << 20
_BYTES_PER_TOKEN = 512  # its id, position, slots, counters and best logits, with room to spare


@dataclass(frozen=True)
class Limits:
    """The engine's largest step."""

    requests: int
    tokens: int
    decode_tokens: int = 1  # for one request, drafts included


class Capture:
    """Every method only queues work on the device. None reads a result."""

    def __init__(self, settings: Settings, checkpoints: list[Checkpoint], limits: Limits, device: torch.device) -> None:
        self._checkpoints, self._device = checkpoints, device
        self._columns = {checkpoint.name: column for column, checkpoint in enumerate(checkpoints)}
        per_request = limits.tokens if settings.rows is None else max(settings.rows, limits.decode_tokens)
        rows = min(limits.tokens, limits.requests * per_request)
        step_bytes = rows * len(checkpoints) * RAW.itemsize + limits.tokens * _BYTES_PER_TOKEN + _MB
        self._numbers = Channel(device, step_bytes, max(64 * _MB, 2 * step_bytes))
        vector_bytes = 64 * _MB if settings.level == "light" else 256 * _MB
        self._vectors = Channel(device, vector_bytes, 2 * vector_bytes)
        self._indices = torch.zeros(4 * rows, dtype=torch.int64, device=device)
        self._column_tensors: dict[tuple[str, ...], Tensor] = {}

    def begin(self, batch: Batch, plan: Plan) -> None:
        parts = (plan.rows, plan.logit_rows, plan.logit_sources, plan.held)
        flat = torch.from_numpy(np.concatenate(parts).astype(np.int64))
        indices = self._indices[: len(flat)].copy_(upload(flat, self._device))
        self.rows, self._logit_rows, self._logit_sources, self._held = torch.split(indices, [len(p) for p in parts])
        self._padded_tokens, self._logits = batch.padded_tokens, int(batch.logit_counts.sum())
        self._top_pieces = 0
        self._numbers.clear()
        self._vectors.clear()
        prints = self._numbers.claim("prints", (len(plan.rows), len(self._checkpoints), RAW_WORDS), torch.int64)
        if prints is None:
            raise MemoryError("the step has more rows than the engine's limits allow")
        self._prints = prints.zero_()  # so that a checkpoint that does not fire reads as not taken

    def note(self, name: str, tensor: Tensor) -> None:
        """Keeps a small tensor whole, under one of the names that `frame.assemble` reads."""
        if not self._numbers.put(name, tensor):
            raise MemoryError(f"no room for {name}")

    def take(self, name: str, tensor: Tensor) -> None:
        """Fingerprints the chosen rows of [tokens, ...] or [1, tokens, ...].

        Any other shape does not hold this batch's tokens in order, and the checkpoint stays untaken.
        """
        if tensor.dim() > 2 and tensor.shape[:2] == (1, self._padded_tokens):
            tensor = tensor[0]
        if len(self.rows) and tensor.shape[:1] == (self._padded_tokens,) and tensor.numel():
            self.take_gathered([name], tensor.index_select(0, self.rows).reshape(len(self.rows), 1, -1))

    def take_gathered(self, names: Sequence[str], rows: Tensor, present: Tensor | None = None) -> None:
        """Fingerprints [chosen rows, checkpoints, width] for checkpoints that are sharded alike."""
        checkpoint = self._checkpoints[self._columns[names[0]]]
        prints = fingerprint(rows.flatten(0, 1), checkpoint.shard, checkpoint.masked).view(*rows.shape[:2], -1)
        if present is not None:
            prints *= present[:, None, None]
        if (key := tuple(names)) not in self._column_tensors:
            self._column_tensors[key] = upload(
                torch.tensor([self._columns[n] for n in key], device="cpu"), self._device
            )
        self._prints.index_copy_(1, self._column_tensors[key], prints)
        if len(self._held):
            for name, vectors in zip(names, rows.index_select(0, self._held).unbind(1), strict=True):
                self._vectors.put(name, vectors)

    def take_logits(self, name: str, logits: Tensor) -> None:
        """Fingerprints [rows with logits, vocabulary]."""
        if not len(self._logit_rows) or len(logits) != self._logits:
            return
        column = self._columns[name]
        # All rows, as a gathered copy of the chosen ones would be a second tensor of the logits' size.
        prints = fingerprint(logits, masked=self._checkpoints[column].masked)
        self._prints[:, column].index_copy_(0, self._logit_rows, prints.index_select(0, self._logit_sources))
        room = self._vectors.claim(name, (len(self._held), logits.shape[1]), logits.dtype) if len(self._held) else None
        if room is not None:  # a held row without logits gets row 0's, and the dump blanks it
            sources = torch.zeros_like(self.rows).index_copy_(0, self._logit_rows, self._logit_sources)
            torch.index_select(logits, 0, sources.index_select(0, self._held), out=room)

    def note_top_logits(self, processed: Tensor) -> None:
        values, ids = processed.topk(min(TOP_LOGITS, processed.shape[1]))
        self.note(f"top_ids{self._top_pieces}", ids)
        self.note(f"top_values{self._top_pieces}", values.float())
        self._top_pieces += 1

    def send(self) -> tuple[Parcel | None, Parcel | None]:
        numbers = self._numbers.send()
        return numbers, self._vectors.send() if numbers and len(self._held) else None
