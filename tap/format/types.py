"""The types of the numbers in a record."""

from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

# A larger number in a file is refused when it is decoded: neither numpy nor SQLite could hold it.
Int = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]
Hashes = NDArray[np.uint64]


Matrix = NDArray[np.float32]  # [rows, checkpoints]
