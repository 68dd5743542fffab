"""Turns one call of a model into spans: runs of tokens that the recorder takes as requests."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from tapreport.tap.format.types import Flags, Ints

_MEDIA = ("pixel_values", "input_features", "audio_values", "inputs_embeds")


@dataclass(frozen=True)
class TokenSpan:
    line: int  # in the batch
    tokens: list[int]  # its sequence, up to its own last token
    columns: Ints  # where its own tokens are in the line
    dumped: bool = False

    @property
    def start(self) -> int:
        return len(self.tokens) - len(self.columns)

    def cut(self, first: int, end: int) -> Self:
        """Its own tokens from `first` to before `end`."""
        return replace(self, tokens=self.tokens[: self.start + end], columns=self.columns[first:end])


@dataclass(frozen=True)
class Call:
    """A forward pass's inputs, on the host."""

    ids: Ints  # [batch, past and new tokens]
    real: Flags  # the same shape: not padding
    past: int
    positions: Ints | None  # [batch, new tokens]
    logit_columns: Ints  # the new tokens that get logits

    @classmethod
    def of(cls, arguments: dict[str, Any], past: int, earlier: Ints | None) -> Self:
        """`earlier` are the tokens that the cache was filled with. Raises ValueError for what has no prefix key."""
        media = [name for name, value in arguments.items() if name.startswith(_MEDIA) and value is not None]
        if media or arguments.get("input_ids") is None:
            raise ValueError(f"only input_ids identify a row, and this call has {media[0] if media else 'none'}")
        ids = _host(arguments["input_ids"])
        lines, width = ids.shape
        if past:
            if earlier is None or len(earlier) != lines or earlier.shape[1] < past:
                raise ValueError("its cache was filled or rearranged outside the recording")
            ids = np.concatenate([earlier[:, :past], ids], 1)
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        if mask is not None and not (isinstance(mask, Tensor) and mask.shape == ids.shape):
            raise ValueError("its attention mask is not [batch, tokens], so what a row attends to is unknown")
        if positions is not None:
            positions = np.broadcast_to(_host(positions[0] if positions.dim() == 3 else positions), (lines, width))
        keep = arguments.get("logits_to_keep", 0)
        columns = np.arange(width)[_host(keep) if isinstance(keep, Tensor) else slice(-(keep or 0), None)]
        return cls(ids, np.ones(ids.shape, bool) if mask is None else _host(mask) != 0, past, positions, columns)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ids), self.ids.shape[1] - self.past

    def spans(self) -> list[TokenSpan]:
        """One for each sequence. In a line with no padding, a position of 0 starts another, as trainers pack them."""
        spans = []
        for line, (ids, real) in enumerate(zip(self.ids, self.real, strict=True)):
            columns = np.flatnonzero(real[self.past :])
            if self.positions is None or self.past or not real.all():
                spans.append(TokenSpan(line, ids[real].tolist(), columns))
            else:
                packed = np.split(columns, np.flatnonzero(self.positions[line] == 0))
                spans += [TokenSpan(line, ids[own].tolist(), own) for own in packed]
        return [span for span in spans if len(span.columns)]

    def positions_of(self, span: TokenSpan) -> Ints:
        if self.positions is None:
            return np.arange(span.start, len(span.tokens))
        return np.asarray(self.positions[span.line, span.columns])

    def logits_of(self, span: TokenSpan) -> Ints:
        """Where the span's last tokens are in its line of the logits, for as many as have any."""
        places = np.full(self.shape[1], -1)
        places[self.logit_columns] = np.arange(len(self.logit_columns))
        own = places[span.columns]
        return np.asarray(own[max(np.flatnonzero(own < 0), default=-1) + 1 :])


@dataclass(frozen=True)
class Choice:
    """The positions to record of a single sequence. They are sorted, and the last two are among the first."""

    rows: Ints
    with_logits: Ints
    dumped: Ints

    def spans(self, whole: TokenSpan) -> list[TokenSpan]:
        dumped = np.isin(self.rows, self.dumped)
        kinds = 2 * dumped + np.isin(self.rows, self.with_logits)
        breaks = np.flatnonzero((np.diff(self.rows) != 1) | (np.diff(kinds) != 0)) + 1
        return [
            replace(whole.cut(self.rows[run[0]], self.rows[run[-1]] + 1), dumped=bool(dumped[run[0]]))
            for run in np.split(np.arange(len(self.rows)), breaks)
        ]


def _host(tensor: Tensor) -> Ints:
    return np.array(tensor.detach().cpu().long().numpy())
