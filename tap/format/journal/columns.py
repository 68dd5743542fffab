"""Packs a column of integers into as few bits as it needs, and a predicted one as its exceptions."""

from typing import Any

import numpy as np
import pybase64
from numpy.typing import NDArray

from tapreport.tap.format.types import Ints

MOST_ENTRIES = 1 << 24  # a constant column takes no room, so its length needs a limit of its own

Column = str | list[str]  # all of its values, or the places and the values of its exceptions


def pack_ints(values: NDArray[Any]) -> str:
    """`count:least:bits:base64`."""
    if not len(values):
        return "0:0:0:"
    least = int(values.min())
    above = (values.astype("<i8", copy=False) - least).view(np.uint8).reshape(-1, 8)
    bits = (int(values.max()) - least).bit_length()
    data = np.packbits(np.unpackbits(above, 1, bits, "little"), bitorder="little").tobytes() if bits else b""
    return f"{len(values)}:{least}:{bits}:{pybase64.b64encode_as_string(data)}"


def unpack_ints(text: str) -> Ints:
    *numbers, packed = text.split(":")
    count, least, bits = map(int, numbers)
    data = np.frombuffer(pybase64.b64decode(packed, validate=True), np.uint8)
    if not (0 <= count <= MOST_ENTRIES and 0 <= bits <= 64 and len(data) == -(-count * bits // 8)):
        raise ValueError("a packed column has the wrong length")
    words = np.zeros((count, 64), np.uint8)
    words[:, :bits] = np.unpackbits(data, count=count * bits, bitorder="little").reshape(count, bits)
    return np.asarray(np.packbits(words, bitorder="little").view("<i8") + np.int64(least))


def encode_column(values: NDArray[Any], predicted: NDArray[Any]) -> Column | None:
    """None if the prediction is right."""
    if len(values) != len(predicted):
        return pack_ints(values)
    places = (values != predicted).nonzero()[0]
    if not len(places):
        return None
    return pack_ints(values) if 2 * len(places) > len(values) else [pack_ints(places), pack_ints(values[places])]


def decode_column(column: Column | None, predicted: NDArray[Any]) -> Ints:
    if isinstance(column, str):
        return unpack_ints(column)
    values = predicted.astype(np.int64)
    if column is not None:
        places, exceptions = map(unpack_ints, column)
        values[places] = exceptions
    return values
