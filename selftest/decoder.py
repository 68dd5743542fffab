"""A small decoder with random weights, a paged KV cache and one recurrent layer. A graph can capture its forward pass.

No request's values reach another's, not even a NaN times zero, so that each planted fault has one victim.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from tapreport.tap.format.records import Checkpoint
from tapreport.tap.messages.block_tables import CacheGroupSpec
from tapreport.tap.recorder import CacheGroup

LAYERS, RECURRENT_LAYER = 4, 1
VOCAB_SIZE, BLOCK_SIZE, MAX_BLOCKS_PER_REQ, NUM_BLOCKS = 1000, 8, 6, 96
KV_GROUP, STATE_GROUP = 0, 1
_HIDDEN, _HEADS, _HEAD_SIZE, _WINDOW = 192, 3, 64, 3
_STATE_DECAYS = 4  # a state has each channel at so many rates of decay

Take = Callable[[str, Tensor], None]


@dataclass(frozen=True)
class ForwardInputs:
    """Every request has the same number of tokens. Padding has slot -1 and the null block."""

    input_ids: Tensor  # [tokens]
    positions: Tensor
    slots: Tensor
    mlp_gains: Tensor  # [tokens, layers], all 1 unless a fault is planted
    seq_lens: Tensor  # [requests]
    kv_table: Tensor  # [requests, blocks]
    state_table: Tensor  # [requests, 1]


def checkpoints(deep: bool) -> list[Checkpoint]:
    """In the order of the forward pass."""
    found = [Checkpoint("embed")] if deep else []
    for layer in range(LAYERS):
        names = ["conv", "state"] if layer == RECURRENT_LAYER else ["kv"]
        if deep:
            names = ["attn.in", *names, "attn.out", "mlp.in", "mlp.out", "resid"]
        found += [Checkpoint(f"L{layer}.{name}", layer) for name in names]
    return found


class PagedDecoder:
    def __init__(self, device: torch.device, take: Take | None) -> None:
        """`take` is given the `deep` checkpoints."""
        self._take: Take = take or (lambda name, tensor: None)
        generator = torch.Generator().manual_seed(0)

        def weight(*shape: int, scale: float = _HIDDEN**-0.5) -> Tensor:
            return (torch.randn(shape, generator=generator) * scale).bfloat16().to(device)

        def cache(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
            """Padding writes to one more block, where a kernel would skip it."""
            return torch.zeros(NUM_BLOCKS + 1, *shape, dtype=dtype, device=device)

        self._embedding, self._head = weight(VOCAB_SIZE, _HIDDEN, scale=1), weight(_HIDDEN, VOCAB_SIZE)
        self._qkv, self._conv = weight(LAYERS, _HIDDEN, 3 * _HIDDEN), weight(_HIDDEN, _WINDOW + 1, scale=0.5)
        self._out, self._up, self._down = (weight(LAYERS, _HIDDEN, _HIDDEN) for _ in range(3))
        self._frequencies = (10000 ** -torch.linspace(0, 1, _HEAD_SIZE // 2)).to(device)
        self._decays = torch.linspace(0.3, 0.9, _STATE_DECAYS)[:, None].to(device)
        attention_layers = [layer for layer in range(LAYERS) if layer != RECURRENT_LAYER]
        self.kv = {layer: cache(BLOCK_SIZE, _HEADS, 2 * _HEAD_SIZE) for layer in attention_layers}
        self.windows, self.states = cache(_WINDOW, _HIDDEN), cache(_STATE_DECAYS, _HIDDEN, dtype=torch.float32)

    def cache_groups(self) -> dict[int, CacheGroup]:
        rows = {f"L{layer}.kv": cache[:NUM_BLOCKS] for layer, cache in self.kv.items()}
        states = {
            f"L{RECURRENT_LAYER}.conv": self.windows[:NUM_BLOCKS, None],
            f"L{RECURRENT_LAYER}.state": self.states[:NUM_BLOCKS].view(NUM_BLOCKS, 1, 1, -1),
        }
        return {
            KV_GROUP: CacheGroup(rows, CacheGroupSpec(BLOCK_SIZE, NUM_BLOCKS, MAX_BLOCKS_PER_REQ)),
            STATE_GROUP: CacheGroup(
                states, CacheGroupSpec(BLOCK_SIZE * MAX_BLOCKS_PER_REQ, NUM_BLOCKS, 1, recurrent=True)
            ),
        }

    def forward(self, inputs: ForwardInputs) -> Tensor:
        """The final hidden states, [tokens, hidden]."""
        stream = self._taken("embed", self._embedding.index_select(0, inputs.input_ids))
        for layer in range(LAYERS):
            mix = self._recur if layer == RECURRENT_LAYER else self._attend
            projected = self._taken(f"L{layer}.attn.in", _norm(stream)) @ self._qkv[layer]
            mixed = mix(layer, projected.view(len(inputs.seq_lens), -1, 3, _HIDDEN), inputs)
            stream = stream + self._taken(f"L{layer}.attn.out", mixed.reshape(-1, _HIDDEN) @ self._out[layer])
            mlp = silu(self._taken(f"L{layer}.mlp.in", _norm(stream)) @ self._up[layer]) @ self._down[layer]
            stream = stream + self._taken(f"L{layer}.mlp.out", mlp * inputs.mlp_gains[:, layer, None])
            self._take(f"L{layer}.resid", stream)
        return _norm(stream)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return hidden_states @ self._head

    def _taken(self, name: str, tensor: Tensor) -> Tensor:
        self._take(name, tensor)
        return tensor

    def _attend(self, layer: int, projected: Tensor, inputs: ForwardInputs) -> Tensor:
        """`projected` is [requests, tokens of each, 3, hidden]."""
        cache, (reqs, query_len) = self.kv[layer], projected.shape[:2]
        query, key, value = projected.view(reqs, query_len, 3, _HEADS, _HEAD_SIZE).unbind(2)
        angles = inputs.positions.view(reqs, query_len, 1, 1) * self._frequencies
        rows = torch.cat([_rotate(key, angles).bfloat16(), value], 3).flatten(0, 1)
        cache.flatten(0, 1).index_copy_(0, inputs.slots.masked_fill(inputs.slots < 0, NUM_BLOCKS * BLOCK_SIZE), rows)

        context = cache.index_select(0, inputs.kv_table.flatten()).view(reqs, -1, _HEADS, 2 * _HEAD_SIZE).float()
        # How far each cache row lies past the request's last token: [requests, rows].
        ahead = torch.arange(1, context.shape[1] + 1, device=cache.device) - inputs.seq_lens[:, None]
        keys, values = context.masked_fill(ahead[:, :, None, None] > 0, 0).chunk(2, 3)
        is_later = ahead[:, None, None, :] > torch.arange(1 - query_len, 1, device=cache.device)[:, None]
        scores = torch.einsum("rqhd,rkhd->rhqk", _rotate(query, angles), keys) / math.sqrt(_HEAD_SIZE)
        return torch.einsum("rhqk,rkhd->rqhd", scores.masked_fill(is_later, -1e30).softmax(3), values).bfloat16()

    def _recur(self, layer: int, projected: Tensor, inputs: ForwardInputs) -> Tensor:
        gate, key, value = projected.unbind(2)
        blocks, is_new = inputs.state_table[:, 0].long(), inputs.seq_lens[:, None, None] == projected.shape[1]
        window, state = (cache.index_select(0, blocks).masked_fill(is_new, 0) for cache in (self.windows, self.states))
        window = torch.cat([window, value], 1)
        updates = (window.unfold(1, _WINDOW + 1, 1).float() * self._conv).sum(3) * key.sigmoid()
        outputs = []
        for update in updates.unbind(1):
            state = torch.addcmul(update[:, None], state, self._decays)
            outputs.append(state)
        targets = blocks.masked_fill(blocks == 0, NUM_BLOCKS)
        self.windows.index_copy_(0, targets, window[:, -_WINDOW:])
        self.states.index_copy_(0, targets, state)
        return (torch.stack(outputs, 1).mean(2) * gate.sigmoid()).bfloat16()


def _norm(stream: Tensor) -> Tensor:
    values = stream.float()
    return (values * (values.square().mean(1, keepdim=True) + 1e-6).rsqrt()).bfloat16()


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """RoPE, in float32."""
    (first, second), cos, sin = heads.float().chunk(2, 3), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], 3)
