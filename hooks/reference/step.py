"""One forward pass as a step of the recorder."""

import numpy as np
import torch
from torch import Tensor

from ...tap.frame import Arrival
from ...tap.record import Admission, Ints
from ...tap.recorder import Recorder
from ...tap.rows import DUMP_MARK, Batch
from .points import LOGITS, ROTATED
from .spans import Call, Span


class Pass:
    """The recorder sees the spans' tokens end to end, as it does an engine's batch."""

    def __init__(self, recorder: Recorder, number: int, call: Call, spans: list[Span], device: torch.device) -> None:
        self._recorder, self._capture, self._device = recorder, recorder.capture, device
        self._shape, self._logit_shape = call.shape, (call.shape[0], len(call.logit_columns))
        self._reqs = [f"pass{number}-{n}{f'-{DUMP_MARK}' * span.dumped}" for n, span in enumerate(spans)]
        self._rows = self._flat(spans, [span.columns for span in spans], self._shape[1])
        logits = [call.logits_of(span) for span in spans]
        self._logit_rows = self._flat(spans, logits, self._logit_shape[1])
        self._logit_counts = np.array([len(places) for places in logits])
        starts, counts = np.array([[span.start, len(span.columns)] for span in spans]).T.copy()
        positions = np.concatenate([call.positions_of(span) for span in spans])
        # Left padding without position ids moves every position, which changes no output.
        self._shifted = call.positions is None and any(call.past + span.columns[0] != span.start for span in spans)

        for seat, (req, span) in enumerate(zip(self._reqs, spans, strict=True)):
            admission = Admission(req, span.tokens, len(span.tokens), span.start, sampling={"teacher_forced": True})
            recorder.admit(seat, Arrival(admission))
        prefill = np.full(len(spans), not call.past or self._shape[1] > 1)
        recorder.begin(
            Batch(self._reqs, np.arange(len(spans)), counts, self._logit_counts, prefill, starts, counts.sum())
        )
        tokens = np.concatenate([span.tokens[span.start :] for span in spans])
        # Nothing is sampled here. A row's pick is the token that follows it, or else its best.
        following = (
            [*span.tokens, -1][len(span.tokens) + 1 - len(own) :] for span, own in zip(spans, logits, strict=True)
        )
        self._following = np.array([token for own in following for token in own], np.int64)
        self._notes = {"tokens": tokens, "positions": positions, "computed": starts, "seq_lens": starts + counts}

    def take(self, name: str, tensor: Tensor) -> None:
        rows = self._gather(tensor, self._shape, self._rows)
        if rows is not None and not (self._shifted and name.partition(".")[2] in ROTATED):
            self._capture.take(name, rows)

    def finish(self, logits: Tensor | None) -> None:
        for name, values in self._notes.items():
            self._capture.note(name, self._upload(values))
        logits = None if logits is None else self._gather(logits, self._logit_shape, self._logit_rows)
        if logits is not None and len(logits):
            self._capture.take_logits(LOGITS.name, logits)
            self._capture.note_top_logits(logits)
            given = self._upload(self._following)
            picks = torch.split(given.where(given >= 0, logits.argmax(1)), self._logit_counts.tolist())
            self._capture.note("sampled", torch.nn.utils.rnn.pad_sequence(list(picks), batch_first=True))
            self._capture.note("num_sampled", self._upload(self._logit_counts))
        self._recorder.commit()
        self._recorder.finish(self._reqs)

    def _flat(self, spans: list[Span], columns: list[Ints], width: int) -> Tensor:
        return self._upload(np.concatenate([span.line * width + own for span, own in zip(spans, columns, strict=True)]))

    def _upload(self, values: Ints) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)

    def _gather(self, tensor: Tensor, shape: tuple[int, int], rows: Tensor) -> Tensor | None:
        """Of [batch, tokens, ...] or [batch x tokens, ...], on any device. None for another shape."""
        tokens = shape[0] * shape[1]
        if not tensor.numel() or (tensor.shape[:2] != shape and len(tensor) != tokens):
            return None
        return tensor.detach().reshape(tokens, -1).index_select(0, rows.to(tensor.device)).to(self._device)
