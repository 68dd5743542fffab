"""Decode steps at the shapes of real models, with the tap's work and nothing else."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tapreport.tap.format.records import Checkpoint, NewRequest
from tapreport.tap.messages.block_tables import Blocks, CacheGroupSpec
from tapreport.tap.recorder import CacheGroup, Gather, Limits

from .recording import DeviceInputs, RecorderDriver, Schedule, settings_for

BATCHES = (1, 64, 256)
CONTEXT = 1000  # tokens that a request starts with
_MAX_MODEL_LEN = 1056
_MAX_NUM_TOKENS = 8192
_SPREAD_BYTES = 1 << 30  # layers that overlap still lie this far apart in all, which is many times any L2 cache
MOST_CACHE_BYTES = 8 << 30
_SAMPLING = {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "logprobs": 0}


@dataclass(frozen=True)
class ModelShape:
    """What one rank holds. Activations and the KV cache are bfloat16."""

    name: str
    layers: int
    hidden_size: int
    kv_heads: int
    head_size: int
    vocab_size: int
    block_size: int = 16
    recurrent_groups: int = 0  # so many recurrent layers come before each attention layer
    conv_window: tuple[int, int] = (0, 0)  # bfloat16 [time, channels]
    state_elements: int = 0  # float32

    @property
    def layers_per_group(self) -> int:
        return self.layers // (self.recurrent_groups + 1)

    @property
    def page_bytes(self) -> int:
        """Of one block of one layer. As in vLLM, a recurrent layer's page is padded to attention's."""
        return self.block_size * self.kv_heads * 2 * self.head_size * 2

    def num_blocks(self, batch: int) -> int:
        return 1 + batch * (-(-_MAX_MODEL_LEN // self.block_size) + self.recurrent_groups)

    def least_cache_bytes(self, batch: int) -> int:
        layer = self.num_blocks(batch) * self.page_bytes
        return min(layer * self.layers_per_group, layer + _SPREAD_BYTES)

    def target_ms(self, batch: int) -> float:
        """The most that the tap should add to a step on an H100."""
        return 0.15 if batch <= 64 and not self.recurrent_groups else 0.3


SHAPES = (
    ModelShape("Llama-70B at TP=8", layers=80, hidden_size=8192, kv_heads=1, head_size=128, vocab_size=128256),
    ModelShape("Qwen3-8B", layers=36, hidden_size=4096, kv_heads=8, head_size=128, vocab_size=151936),
    ModelShape(
        "Qwen3.5-MoE",
        layers=40,
        hidden_size=2048,
        kv_heads=2,
        head_size=256,
        vocab_size=248320,
        block_size=1056,  # the least multiple of 16 whose page holds a window and a state
        recurrent_groups=3,
        conv_window=(3, 8192),
        state_elements=32 * 128 * 128,
    ),
)


class DecodeSteps:
    """A batch that decodes for ever. Call `prepare`, then `step`. No model runs, so the caches hold anything.

    Entering admits the requests, in a step of their own. `level` is "light" or "guard".
    """

    def __init__(
        self,
        shape: ModelShape,
        batch: int,
        device: torch.device,
        folder: Path,
        level: str = "light",
        cache_bytes: int = MOST_CACHE_BYTES,
    ) -> None:
        """Layers overlap as far as they must to fit `cache_bytes`, but take `shape.least_cache_bytes` at least."""
        self._shape, self._batch, self._device = shape, batch, device
        self._settings = settings_for(level, folder)
        self._cache_bytes = max(cache_bytes, shape.least_cache_bytes(batch))
        self._attention_group = shape.recurrent_groups
        self._random = np.random.default_rng(0)
        blocks = 1 + self._random.permutation(shape.num_blocks(batch) - 1).reshape(batch, -1)
        self._tables = np.split(blocks, range(1, shape.recurrent_groups + 1), axis=1)
        self._reqs: list[str] = []
        self._computed = np.zeros(batch, np.int64)
        self._admissions = 0

    @torch.inference_mode()
    def __enter__(self) -> Self:
        shape, batch, device = self._shape, self._batch, self._device
        checkpoints, caches = self._allocate_caches()
        self._device_tables = [torch.tensor(table, dtype=torch.int32, device=device) for table in self._tables]
        generator = torch.Generator(device).manual_seed(0)
        self._hidden_states, self._logits = (
            torch.randn(batch, width, generator=generator, dtype=torch.bfloat16, device=device)
            for width in (shape.hidden_size, shape.vocab_size)
        )
        self._processed = self._logits.float()
        self._sampled = self._processed.argmax(1, keepdim=True)
        self._logprobs = self._processed.log_softmax(1).gather(1, self._sampled)
        self._num_sampled = torch.ones(batch, dtype=torch.int32, device=device)
        limits = Limits(max(batch, *BATCHES), _MAX_NUM_TOKENS)
        self._driver = RecorderDriver(self._settings, shape.name, checkpoints, limits, device)
        self.recorder = self._driver.recorder
        with ExitStack() as on_error:
            on_error.callback(self.__exit__)
            self._driver.warm_up(caches)
            self._driver.arm()
            self._admit()
            on_error.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.recorder.unbind_caches()  # nobody wants a final audit of these
        self.recorder.close()

    @torch.inference_mode()
    def prepare(self) -> None:
        """Moves every request on by a token. It may wait for the device. Full requests are replaced, in a step."""
        if self._computed.max() + 1 == _MAX_MODEL_LEN:
            self._admit()
        self._computed = self._computed + 1
        columns, offsets = np.divmod(self._computed, self._shape.block_size)
        none: list[list[int]] = [[]] * self._attention_group
        appended: list[tuple[str, Blocks]] = [
            (self._reqs[i], [*none, [int(self._tables[-1][i, columns[i]])]]) for i in np.flatnonzero(offsets == 0)
        ]
        self._set_step([], [], appended)

    @torch.inference_mode()
    def step(self) -> None:
        self._driver.before_forward(self._schedule, self._inputs)
        self._driver.after_forward(self._inputs, self._hidden_states)
        self._driver.after_sampling(self._logits, self._processed, self._sampled, self._logprobs, self._num_sampled)

    def _admit(self) -> None:
        """As after a prefix hit. The lengths differ, so that the requests do not all need a block in one step."""
        self._admissions += 1
        finished, self._reqs = self._reqs, [f"req-{self._admissions}-{i}" for i in range(self._batch)]
        self._computed = CONTEXT - np.arange(self._batch) % 16
        admitted: list[tuple[NewRequest, Blocks]] = []
        fed = self._sampled[:, 0].tolist()
        for i, (req, cached) in enumerate(zip(self._reqs, self._computed.tolist(), strict=True)):
            prompt = [*self._random.integers(self._shape.vocab_size, size=cached).tolist(), fed[i]]
            request = NewRequest(req, prompt, len(prompt), cached, sampling=_SAMPLING, standard_sampler=True)
            columns = cached // self._shape.block_size + 1
            admitted.append((request, [table[i, :columns].tolist() for table in self._tables]))
        self._set_step(finished, admitted, [])
        self.step()

    def _set_step(
        self, finished: list[str], admitted: list[tuple[NewRequest, Blocks]], appended: list[tuple[str, Blocks]]
    ) -> None:
        batch, computed, block_size = self._batch, self._computed, self._shape.block_size
        ones, prefilling = np.ones(batch, np.int64), np.full(batch, bool(admitted))
        self._schedule = Schedule(self._reqs, ones, computed, ones, prefilling, batch, finished, admitted, appended)
        slots = self._tables[-1][np.arange(batch), computed // block_size] * block_size + computed % block_size
        positions = torch.tensor(computed, device=self._device)
        self._inputs = DeviceInputs(
            input_ids=self._sampled[:, 0].int(),
            positions=positions,
            seq_lens=positions.int() + 1,
            num_computed_tokens=Gather(positions.int(), torch.arange(batch, device=self._device)),
            block_tables=self._device_tables,
            slot_mappings={self._attention_group: torch.tensor(slots, device=self._device)},
        )

    def _allocate_caches(self) -> tuple[list[Checkpoint], dict[int, CacheGroup]]:
        """As in vLLM, the groups share one pool of blocks, and the nth layers of all groups share their pages."""
        shape, groups = self._shape, self._attention_group + 1
        blocks, later_layers = shape.num_blocks(self._batch), shape.layers_per_group - 1
        shift = min(blocks, (self._cache_bytes // shape.page_bytes - blocks) // max(later_layers, 1))
        pool = torch.empty(blocks + later_layers * shift, shape.page_bytes, dtype=torch.uint8, device=self._device)
        checkpoints: list[Checkpoint] = []
        views: list[dict[str, Tensor]] = [{} for _ in range(groups)]
        for layer in range(shape.layers):
            nth, group = divmod(layer, groups)
            for name, view in self._views(pool[nth * shift :][:blocks], group).items():
                checkpoints.append(Checkpoint(f"L{layer}.{name}", layer))
                views[group][checkpoints[-1].name] = view
        caches = {}
        for group, table in enumerate(self._tables):
            recurrent = group != self._attention_group
            spec = CacheGroupSpec(shape.block_size, blocks, table.shape[1], recurrent=recurrent, moves=recurrent)
            caches[group] = CacheGroup(views[group], spec)
        return checkpoints, caches

    def _views(self, pages: Tensor, group: int) -> dict[str, Tensor]:
        shape = self._shape
        if group == self._attention_group:
            return {"kv": pages.view(torch.bfloat16).view(len(pages), shape.block_size, shape.kv_heads, -1)}
        conv_bytes = 2 * shape.conv_window[0] * shape.conv_window[1]
        conv, state = pages[:, :conv_bytes], pages[:, conv_bytes:][:, : 4 * shape.state_elements]
        return {
            "conv": conv.view(torch.bfloat16).view(len(pages), 1, *shape.conv_window),
            "state": state.view(torch.float32).view(len(pages), 1, 1, -1),
        }
