"""One forward pass as a step of the recorder."""

import numpy as np
import torch
from torch import Tensor

from tapreport.tap.format.records import DUMP_MARK, NewRequest
from tapreport.tap.format.types import Ints
from tapreport.tap.recorder import Recorder

from .points import LOGITS
from .spans import Call, TokenSpan


class Pass:
    """The recorder sees the spans' tokens end to end, as it does an engine's batch."""

    def __init__(
        self,
        recorder: Recorder,
        number: int,
        call: Call,
        spans: list[TokenSpan],
        device: torch.device,
        rotary: set[str],
        live: list[str],
        temperature: float | None,
    ) -> None:
        """`rotary` names the checkpoints that depend on the absolute position. Its requests are added to `live`."""
        self._recorder, self._device = recorder, device
        self._shape, self._logit_shape = call.shape, (call.shape[0], len(call.logit_columns))
        self._reqs = [f"pass{number}-{n}{f'-{DUMP_MARK}' * span.dumped}" for n, span in enumerate(spans)]
        self._rows = self._flat(spans, [span.columns for span in spans], self._shape[1])
        logits = [call.logits_of(span) for span in spans]
        self._logit_rows = self._flat(spans, logits, self._logit_shape[1])
        self._num_logits = np.array([len(places) for places in logits])
        starts, counts = np.array([[span.start, len(span.columns)] for span in spans]).T.copy()
        positions = np.concatenate([call.positions_of(span) for span in spans])
        # Left padding without position ids moves every position, which changes no output.
        shifted = call.positions is None and any(call.past + span.columns[0] != span.start for span in spans)
        self._skipped = rotary if shifted else set()

        live += self._reqs
        for req, span in zip(self._reqs, spans, strict=True):
            sampling = {"teacher_forced": True, "temperature": temperature}
            recorder.add_request(NewRequest(req, span.tokens, len(span.tokens), span.start, sampling=sampling))
        recorder.record_batch(
            self._reqs,
            num_scheduled_tokens=counts,
            num_computed_tokens=starts,
            num_logits=self._num_logits,
            is_prefilling=np.full(len(spans), not call.past or self._shape[1] > 1),
            num_tokens_after_padding=int(counts.sum()),
        )
        tokens = np.concatenate([span.tokens[span.start :] for span in spans])
        # Nothing is sampled here. A row's sampled token is the token that follows it, or else its best.
        following = (
            [*span.tokens, -1][len(span.tokens) + 1 - len(own) :] for span, own in zip(spans, logits, strict=True)
        )
        self._following = np.array([token for own in following for token in own], np.int64)
        recorder.record_inputs(
            input_ids=self._upload(tokens),
            positions=self._upload(positions),
            seq_lens=self._upload(starts + counts),
            num_computed_tokens=self._upload(starts),
        )

    def take(self, name: str, tensor: Tensor) -> None:
        rows = self._gather(tensor, self._shape, self._rows)
        if rows is not None and name not in self._skipped:
            self._recorder.record_checkpoint(name, rows)

    def finish(self, logits: Tensor | None) -> None:
        recorder = self._recorder
        logits = None if logits is None else self._gather(logits, self._logit_shape, self._logit_rows)
        if logits is not None and len(logits):
            recorder.record_logits(LOGITS.name, logits)
            recorder.record_processed_logits(logits)
            given = self._upload(self._following)
            sampled = torch.split(given.where(given >= 0, logits.argmax(1)), self._num_logits.tolist())
            padded = torch.nn.utils.rnn.pad_sequence(list(sampled), batch_first=True)
            recorder.record_logprobs(padded)
            recorder.record_sampled(padded, self._upload(self._num_logits))
        recorder.end_step()

    def _flat(self, spans: list[TokenSpan], columns: list[Ints], width: int) -> Tensor:
        return self._upload(np.concatenate([span.line * width + own for span, own in zip(spans, columns, strict=True)]))

    def _upload(self, values: Ints) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)

    def _gather(self, tensor: Tensor, shape: tuple[int, int], rows: Tensor) -> Tensor | None:
        """Of [batch, tokens, ...] or [batch x tokens, ...], on any device. None for another shape."""
        tokens = shape[0] * shape[1]
        if not tensor.numel() or (tensor.shape[:2] != shape and len(tensor) != tokens):
            return None
        return tensor.detach().reshape(tokens, -1).index_select(0, rows.to(tensor.device)).to(self._device)
