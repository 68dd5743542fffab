"""Fingerprints of a whole tensor's rows, on its device, without reading anything back."""

import numpy as np
import torch
from torch import Tensor

from .kernels import Kernels, kernels_for
from .kernels.sources import ORDER_HEAD, TOKENS, Source, Targets, geometry_of_rows, upload
from .prints import RAW_WORDS


def fingerprint(rows: Tensor, shard: int = 0, masked: bool = False, kernels: Kernels | None = None) -> Tensor:
    """[rows, width] to [rows, RAW_WORDS] int64, laid out as `prints.RAW`.

    Elements are numbered as in the whole tensor, of which this is piece number `shard`. With
    `masked`, -inf is a mask and does not count as non-finite.
    """
    (count, width), geometry = rows.shape, geometry_of_rows(rows)
    assert geometry is not None
    order = np.full((ORDER_HEAD + count, 4), -1)
    order[:ORDER_HEAD] = (count, 0, 0, 0), (count, 0, 0, 0)
    order[ORDER_HEAD:, TOKENS] = np.arange(count)
    prints = torch.zeros(count * RAW_WORDS, dtype=torch.int64, device=rows.device)
    if count:
        room = prints.view(torch.uint8)
        targets = Targets(upload(torch.from_numpy(order), rows.device), room, 1, room[:0])
        source = Source(*geometry)._replace(first=shard * width, masked=int(masked))
        (kernels or kernels_for(rows.device.type)).print_tensor(rows, source, targets, TOKENS, count)
    return prints.view(count, RAW_WORDS)
