"""Inputs for the kernels. Each case runs on any kernels and device, and returns all that they wrote."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tapreport.tap.format.fingerprints import PACKED
from tapreport.tap.format.scores import SCORE_WORDS
from tapreport.tap.kernels import Kernels, plain
from tapreport.tap.kernels.descs import (
    HELD,
    LOGITS,
    STATES,
    TOKENS,
    WORDS,
    DescTable,
    OutputBuffers,
    TensorDesc,
    geometry_of_cache,
    geometry_of_matrix,
)

View = Callable[[torch.device], Tensor]
Cut = Callable[[Tensor], Tensor]
Run = Callable[[Kernels, torch.device], dict[str, "Figures"]]
_COLUMNS = 3
_WIDE = 16384 + 1032  # more than one program takes
_FAR = (1 << 32) + (1 << 20)  # bytes


class Figures(NamedTuple):
    """Exact, unless they have a tolerance."""

    values: NDArray[Any]
    relative: float = 0
    absolute: float = 0

    def is_close(self, found: "Figures") -> NDArray[np.bool_]:
        if self.values.dtype.kind != "f" and not self.absolute:
            return np.asarray(self.values == found.values)
        both = (each.values.astype(np.float64) for each in (found, self))
        return np.asarray(np.isclose(next(both), next(both), self.relative, self.absolute, equal_nan=True))


class KernelCase(NamedTuple):
    name: str
    run: Run


def tensors(dtype: torch.dtype, is_slow: bool) -> Iterator[KernelCase]:
    """Row 0 has ordinary numbers, and row 1 any bits, with NaNs, infinities and denormals among them."""
    cuts = {"aligned": (slice(0, 520), 1040), "strided": (slice(1, 260, 2), 7)}
    if not is_slow or dtype == torch.bfloat16:
        cuts["wide"] = slice(0, _WIDE), _WIDE
    if not is_slow:
        cuts |= {"wide and odd": (slice(1, 3 * _WIDE), 0), "very wide": (slice(0, 70 * 16384), 0), "one": (slice(1), 0)}
    for name, (cut, first) in cuts.items():
        stored = _contents(dtype, 2, -(-cut.stop // 8) * 8 + 8)
        view = _view(stored, itemgetter((slice(None), cut)))
        yield KernelCase(f"{name} {dtype}", partial(fingerprint_rows, view, [1, -1, 0], first, name != "strided"))
    if dtype == torch.float32:
        extremes = _contents(dtype, 1, 256) * torch.tensor([[1e35], [1e-25], [1e-42], [0]])
        yield KernelCase("huge, tiny and zero rows", partial(fingerprint_rows, extremes.to, [0, 1, 2, 3], 0, False))


def caches(dtype: torch.dtype, is_slow: bool) -> Iterator[KernelCase]:
    """Stored as [layers, blocks, heads, block_size, head size], as vLLM's are."""
    is_usual = dtype in (torch.bfloat16, torch.float8_e4m3fn)
    shapes = {"aligned": (3, 24)} if is_usual or not is_slow else {}
    if dtype == torch.bfloat16 or (not is_slow and dtype.itemsize == 1):
        shapes["odd"] = 2, 13
    if dtype == torch.float32 or (not is_slow and dtype == torch.bfloat16):
        shapes["wide"] = 1, _WIDE
    if not is_slow and is_usual:
        shapes["eight heads"] = 8, 256
    for name, (heads, size) in shapes.items():
        stored = _contents(dtype, 2, 3 * heads * 2 * size).view(2, 3, heads, 2, size)
        view = _view(stored, lambda tensor: tensor.transpose(2, 3))
        slots = [[5, 6, -1], [2, 0, 3]]
        yield KernelCase(
            f"some cells of {name} {dtype}", partial(read_caches, view, slots, [0, 2, 5] if is_slow else [5, 0, 2, 3])
        )
        if not (is_slow and name == "wide"):
            yield KernelCase(f"{name} {dtype}", partial(read_caches, view, slots, None))


def logits(dtype: torch.dtype, is_slow: bool) -> Iterator[KernelCase]:
    """All are below the zeros that a masked load gives. Row 1 is masked but for a few tokens, and row 2 has ties."""
    widths = [50, _WIDE if dtype == torch.bfloat16 else 1001] if is_slow else [3, 50, 32000, 50257, 248320, 600000]
    for width in widths:
        stored = 3 * torch.randn(3, -(-width // 8) * 8, generator=torch.Generator().manual_seed(width)) - 20
        stored[1, : max(width - 5, 1)], stored[2] = -torch.inf, stored[2].round()
        view = _view(
            stored[: 2 if is_slow and width == _WIDE else 3].to(dtype), itemgetter((slice(None), slice(width)))
        )
        yield KernelCase(f"{width} logits in {dtype}", partial(read_logits, view))


def far_rows(device: torch.device) -> list[KernelCase]:
    """The reference gets the same rows side by side. Raises MemoryError if the device has no room."""
    try:
        memory = torch.empty(_FAR + (1 << 20), dtype=torch.uint8, device=device)
    except RuntimeError:
        raise MemoryError("the device has no room for a tensor of 4 GB") from None

    def far_apart(read: Callable[..., dict[str, Figures]], rows: Tensor, cut: Cut, *arguments: Any) -> Run:
        def run(kernels: Kernels, device: torch.device) -> dict[str, Figures]:
            words = rows.view(WORDS[rows.element_size()])
            if kernels.BACKEND != plain.BACKEND:
                words = memory.view(words.dtype).as_strided(rows.shape, (_FAR // rows.element_size(), 1)).copy_(words)
            return read(lambda _: cut(words).view(rows.dtype), *arguments, kernels, device)

        return run

    def as_cache(rows: Tensor) -> Tensor:
        return rows.view(2, 2, 1, 1, -1).transpose(0, 1)

    found = [KernelCase("logits", far_apart(read_logits, _contents(torch.bfloat16, 3, 256)[::2], Tensor.detach))]
    for dtype, width in product((torch.float8_e4m3fn, torch.bfloat16), (256, 250)):
        rows, name = _contents(dtype, 2, width), f"{width} of {dtype}"
        found.append(KernelCase(name, far_apart(fingerprint_rows, rows, Tensor.detach, [1, 0], 0, False)))
        found.append(
            KernelCase(f"a cache of {name}", far_apart(read_caches, rows, as_cache, [[1, 0], [0, 1]], [0, 3, 1]))
        )
    return found


def fingerprint_rows(
    view: View, picks: list[int], first: int, masked: bool, kernels: Kernels, device: torch.device
) -> dict[str, Figures]:
    tensor = view(device)
    outputs = output_buffers(device, picks, len(tensor), TOKENS, 2 * (32 + tensor[0].numel() * tensor.element_size()))
    desc = TensorDesc._make((*geometry_of_matrix(tensor), first, int(masked), 1, 32, 0, 0))
    kernels.fingerprint_tensor(tensor, desc, outputs, TOKENS, len(picks) + 1)
    return written(outputs)


def read_caches(
    view: View, slots: list[list[int]], cells: list[int] | None, kernels: Kernels, device: torch.device
) -> dict[str, Figures]:
    """The view is [2 layers, blocks, block_size, outer, inner], and each layer has its own slots."""
    layers, entries = list(view(device)), len(slots[0])
    row_bytes = -(-layers[0][0, 0].numel() * layers[0].element_size() // 16) * 16
    places = (8, 0, 0, 0, 1, 0), (8, 0, 2, row_bytes, 0, 1)  # the fields from `first` on
    descs = [TensorDesc._make(geometry_of_cache(own) + rest) for own, rest in zip(layers, places, strict=True)]
    table, index = DescTable(layers, descs), torch.tensor(slots, device=device)
    chosen = None if cells is None else torch.tensor(cells, device=device)
    outputs = output_buffers(device, list(range(entries)), 0, STATES, 2 * entries * row_bytes)
    hashes, sums = (
        torch.full((8 + 2 * entries,), int(cells is None), dtype=torch.int32, device=device) for _ in range(2)
    )
    kernels.fingerprint_cache(table, index, outputs, STATES, entries, chosen)
    kernels.hash_cache(table, index, hashes.view(torch.uint8), 16, 2, chosen)
    found = written(outputs) | {"the ledger's hashes": Figures(hashes.cpu().numpy())}
    if cells is None:  # a sum of any bits may overflow, so the layer of ordinary numbers stands for both
        kernels.sum_cache(DescTable(layers[:1], descs[:1]), index, sums.view(torch.uint8), 16, 2)
        found["the ledger's sums"] = Figures(sums.view(torch.float32).cpu().numpy(), 1e-4, 0.05)
    return found


def read_logits(view: View, kernels: Kernels, device: torch.device) -> dict[str, Figures]:
    """Tied logits may come in any order, so an id is judged by its logit."""
    tensor, found = view(device), {}
    rows, width = tensor.shape
    outputs = output_buffers(device, list(range(rows))[::-1], rows, LOGITS, 0)
    desc = TensorDesc(*geometry_of_matrix(tensor))._replace(masked=1)
    for count in (min(64, width), min(8, width - 1)):
        ids, values = (torch.zeros(rows, count, dtype=dtype, device=device) for dtype in (torch.int64, torch.float32))
        if count == min(64, width):
            kernels.fingerprint_logits(tensor, desc, outputs, rows, ids, values)
        else:
            kernels.top_logits(tensor, ids, values)
        ids = ids.cpu()
        named = tensor.cpu().float().gather(1, ids.clamp(0, width - 1)).where((ids >= 0) & (ids < width), torch.nan)
        found[f"the best {count}"] = Figures(values.cpu().numpy())
        found[f"the ids of the best {count}"] = Figures(named.numpy())
        found[f"repeats among the best {count}"] = Figures((ids.sort().values.diff() == 0).numpy())
    tokens = torch.tensor([width, width - 1, width // 2], device=device)
    plan = torch.tensor([[2, 0.5], [1, 1], [0, 1.3]][:rows], device=device)
    scores = torch.zeros(rows, SCORE_WORDS, device=device)
    kernels.score_tokens(tensor, tokens, plan, scores)
    return written(outputs) | found | {"scores": Figures(scores.cpu().numpy(), 2e-5)}


def output_buffers(device: torch.device, picks: list[int], rows: int, row_kind: int, room: int) -> OutputBuffers:
    """The row map takes `picks` of so many `rows`, and holds every other one's vector. A stale entry follows."""
    row_map = np.full((len(picks) + 3, 4), -1)
    row_map[:2], row_map[-1] = 0, 0
    row_map[0, row_kind], row_map[0, HELD], row_map[1, 0] = rows, (len(picks) + 1) // 2, len(picks)
    row_map[2:-1, row_kind], row_map[2:-1:2, HELD] = picks, np.arange(row_map[0, HELD])
    sizes = (len(picks) + 1) * _COLUMNS * PACKED.itemsize, room
    fingerprints, vectors = (torch.zeros(size, dtype=torch.uint8, device=device) for size in sizes)
    return OutputBuffers(torch.from_numpy(row_map).to(device), fingerprints, _COLUMNS, vectors)


def written(outputs: OutputBuffers) -> dict[str, Figures]:
    packed = outputs.fingerprints.cpu().numpy().view(PACKED)
    return {
        "hashes": Figures(packed["hash"]),
        "non-finite counts": Figures(packed["nonfinite"]),
        "norms": Figures(packed["sketch"]["norm"], 2e-5, 1e-44),
        "peaks": Figures(packed["sketch"]["peak"], 2e-3),
        "sums": Figures(packed["sketch"]["sums"], absolute=1),
        "dumped bytes": Figures(outputs.vectors.cpu().numpy()),
    }


def _contents(dtype: torch.dtype, rows: int, width: int) -> Tensor:
    """Ordinary numbers, but for row 1."""
    random = torch.Generator().manual_seed(width)
    numbers = (20 * torch.randn(rows, width, generator=random)).to(dtype).view(torch.uint8)
    numbers[1:2] = torch.randint(2 if dtype == torch.bool else 256, numbers.shape[1:], generator=random)
    return numbers.view(dtype)


def _view(stored: Tensor, cut: Cut) -> View:
    """The cut comes after the copy, which would make it contiguous."""
    return lambda device: cut(stored.view(WORDS[stored.element_size()]).to(device)).view(stored.dtype)
