"""Writes what `torch.load(weights_only=True)` reads, without torch: a zip of a pickle and each tensor's bytes."""

import io
import pickle
import zipfile
from typing import Any, NamedTuple

from tapreport.tap.messages.ring import Bytes


class Matrix(NamedTuple):
    data: Bytes  # [rows, bytes]
    dtype: str  # as torch names it
    width: int


def torch_file(value: dict[str, Any]) -> bytes:
    """`value` is plain data, with a `Matrix` in a dict for each tensor."""
    storages: list[Bytes] = []
    records = {"data.pkl": pickle.PROTO + b"\x02" + _pickled(value, storages) + pickle.STOP}
    records |= {f"data/{key}": data.tobytes() for key, data in enumerate(storages)}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in (records | {"byteorder": b"little", "version": b"3\n"}).items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return buffer.getvalue()


def _pickled(value: Any, storages: list[Bytes]) -> bytes:
    """The opcodes that put `value` on the stack. `pickle` would import torch to check each name of torch's."""
    if isinstance(value, dict):
        items = (_pickled(part, storages) for item in value.items() for part in item)
        return pickle.EMPTY_DICT + pickle.MARK + b"".join(items) + pickle.SETITEMS
    if not isinstance(value, Matrix):
        return pickle.dumps(value, 2)[2:-1]
    storages.append(value.data)
    key, size, shape = str(len(storages) - 1), value.data.size, (len(value.data), value.width)
    storage = _tuple(_plain("storage"), _name("torch.storage", "UntypedStorage"), _plain(key, "cpu", size))
    hooks = _name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = (
        storage + pickle.BINPERSID,
        _plain(0, shape, (value.width, 1), False),
        hooks,
        _name("torch", value.dtype),
    )
    return _name("torch._utils", "_rebuild_tensor_v3") + _tuple(*arguments) + pickle.REDUCE


def _plain(*values: Any) -> bytes:
    return b"".join(_pickled(value, []) for value in values)


def _tuple(*parts: bytes) -> bytes:
    return pickle.MARK + b"".join(parts) + pickle.TUPLE


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()
