"""Fingerprints of a whole tensor's rows, on its device, without reading anything back."""

import numpy as np
import torch
from torch import Tensor

from tapreport.tap.format.fingerprints import PACKED_WORDS

from . import Kernels, kernels_for
from .descs import ROW_MAP_HEAD, TOKENS, OutputBuffers, TensorDesc, geometry_of_matrix, upload


def fingerprint(rows: Tensor, shard: int = 0, masked: bool = False, kernels: Kernels | None = None) -> Tensor:
    """[rows, width] to [rows, PACKED_WORDS] int64, laid out as `fingerprints.PACKED`.

    Elements are numbered as in the whole tensor, of which this is shard number `shard`. With
    `masked`, -inf is a mask and does not count as non-finite.
    """
    count, width = rows.shape
    row_map = np.full((ROW_MAP_HEAD + count, 4), -1)
    row_map[:ROW_MAP_HEAD] = (count, 0, 0, 0), (count, 0, 0, 0)
    row_map[ROW_MAP_HEAD:, TOKENS] = np.arange(count)
    fingerprints = torch.zeros(count * PACKED_WORDS, dtype=torch.int64, device=rows.device)
    if count:
        room = fingerprints.view(torch.uint8)
        outputs = OutputBuffers(upload(torch.from_numpy(row_map), rows.device), room, 1, room[:0])
        desc = TensorDesc(*geometry_of_matrix(rows))._replace(first=shard * width, masked=int(masked))
        (kernels or kernels_for(rows.device.type)).fingerprint_tensor(rows, desc, outputs, TOKENS, count)
    return fingerprints.view(count, PACKED_WORDS)
