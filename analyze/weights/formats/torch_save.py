"""Files from torch.save: `.pt`, `pytorch_model.bin`, and each chunk of a distributed checkpoint."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.weights.dtypes import BY_NAME, opaque
from tapreport.analyze.weights.files import File
from tapreport.analyze.weights.findings import corrupt
from tapreport.analyze.weights.inventory import Checksum
from tapreport.analyze.weights.tensor import Chunk, Tensor, TensorLayout, is_index
from tapreport.analyze.weights.text import DEEPEST, TooDeepError
from tapreport.analyze.weights.tiles import Box

from .archives import Archive, is_storage, open_archive, storage_dtype
from .digests import storage_checksum
from .dtensor import Placement, local_part
from .pickles import Inert
from .window import Window

Path = tuple[str, ...]

MOST_ENTRIES = 2_000_000
# A stride of 0 lets a few bytes stand for any number of values.
MOST_REPEATS = 1 << 30

_DENSE = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
_WRAPPERS = {
    f"torch._utils._rebuild_{what}" for what in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
}
_UNREADABLE = {
    "torch._utils._rebuild_sparse_tensor": "it is sparse",
    "torch._utils._rebuild_nested_tensor": "it is a nested tensor",
    "torch._utils._rebuild_qtensor": "it is one of torch's quantized tensors",
    "torch._utils._rebuild_meta_tensor_no_storage": "it is on the meta device, and has no data",
    "torch._utils._rebuild_device_tensor_from_numpy": "it is pickled as a numpy array",
    "torch._utils._rebuild_wrapper_subclass": "it is a tensor subclass with no data",
}
# A pickled module keeps its tensors under these, which its state dict's names leave out.
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


@dataclass
class TorchFile:
    root: Any  # what was saved, as inert data
    tensors: list[Tensor] = field(default_factory=list)
    others: int = 0  # entries that are not tensors
    placements: dict[str, Placement] = field(default_factory=dict)  # of the tensors that are one rank's part
    checksums: list[Checksum] = field(default_factory=list)

    def entry(self, key: str) -> Any:
        return self.root.get(key) if isinstance(self.root, dict) else None

    @property
    def megatron_args(self) -> dict[str, Any]:
        args = self.entry("args")
        args = args.state if isinstance(args, Inert) else args
        return args if isinstance(args, dict) else {}


def read_torch(window: Window) -> TorchFile:
    archive, file = open_archive(window), window.file
    found, users = TorchFile(archive.value), dict[str, list[str]]()
    for keys, value in _Walk(file.name).leaves(archive.value, ()):
        path = keys or ("tensor",)
        if part := local_part(value):
            value, found.placements[".".join(path)] = part
            value = next(_Walk(file.name).leaves(value, ()), (path, None))[1]
        if isinstance(value, Inert) and value.name in _DENSE:
            found.tensors.append(tensor := _dense(path, value.args, archive, file))
            users.setdefault(value.args[0].args[2], []).append(tensor.name)
        elif isinstance(value, Inert) and value.name in _UNREADABLE:
            found.tensors.append(Tensor(path, opaque("unknown"), (0,), (), unreadable=_UNREADABLE[value.name]))
        else:
            found.others += 1
    stored = archive.storages.items()
    found.checksums = [storage_checksum(file, storage, users.get(key, [])) for key, storage in stored if storage.crc]
    return found


class _Walk:
    def __init__(self, file: str) -> None:
        self._file, self._entries = file, 0
        self._above: set[int] = set()

    def leaves(self, value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        self._entries += 1
        if self._entries > MOST_ENTRIES:
            raise InputError(f"{self._file} has more than {MOST_ENTRIES:,} entries")
        if len(self._above) > 4 * DEEPEST or len(path) > DEEPEST:
            raise TooDeepError(self._file)
        if id(value) in self._above:
            return
        if path and is_extra_state(path[-1]):
            yield path, None
        elif (children := _children(value)) is None:
            yield path, value
        else:
            self._above.add(id(value))
            found = (leaf for keys, child in children for leaf in self.leaves(child, path + keys))
            if isinstance(value, Inert):  # an object is one entry, unless it holds tensors
                yield from [leaf for leaf in found if _is_tensor(leaf[1])] or [(path, None)]
            else:
                yield from found
            self._above.remove(id(value))


def is_extra_state(name: str) -> bool:
    """Transformer Engine's pickled bytes, which some versions store as a uint8 tensor."""
    return name.partition("/")[0].rpartition(".")[2].rstrip("0123456789") == "_extra_state"


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Inert) and (value.name in _DENSE or value.name in _UNREADABLE or bool(local_part(value)))


def _children(value: Any) -> list[tuple[Path, Any]] | None:
    if isinstance(value, dict):
        return [(_keys(key), child) for key, child in value.items()]
    if isinstance(value, list | tuple):
        nested = any(isinstance(child, dict | list | tuple | Inert) for child in value)
        return [((str(number),), child) for number, child in enumerate(value)] if nested else None
    if not isinstance(value, Inert) or _is_tensor(value):
        return None
    args = value.args if isinstance(value.args, tuple) else ()
    if value.name in _WRAPPERS:
        return [((), child) for child in args[:1]]
    if value.name == "torch._tensor._rebuild_from_type_v2" and len(args) == 4 and isinstance(args[0], Inert):
        # A wrapper subclass has no data of its own: the real tensors are its attributes.
        wraps = args[0].name.endswith("wrapper_subclass") and args[3]
        return [((), args[3] if wraps else Inert(args[0].name, args[2]))]
    return [((), part) for part in (args, value.state, value.items) if part]


def _keys(key: Any) -> Path:
    if isinstance(key, Inert):
        return (key.name,)
    if isinstance(key, tuple):
        return tuple(name for part in key for name in _keys(part))
    return () if key in _MODULE_PARTS else (str(key),)


def _dense(path: Path, args: Any, archive: Archive, file: File) -> Tensor:
    name = ".".join(path)
    if not (isinstance(args, tuple) and len(args) >= 4 and is_storage(args[0])):
        raise corrupt(file.name, f"describes {name} without a storage")
    key, start, shape, steps = args[0].args[2], *args[1:4]
    if not (is_index([start]) and is_index(shape) and is_index(steps) and len(shape) == len(steps)):
        raise corrupt(file.name, f"gives {name} an impossible shape or stride")
    shape, named = tuple(shape), args[6] if len(args) > 6 and isinstance(args[6], Inert) else None
    dtype = BY_NAME.get(named.name.removeprefix("torch.")) if named else storage_dtype(args[0])
    if dtype is None:
        unknown = (named or args[0].args[1]).name
        return Tensor(path, opaque(unknown), shape, (), unreadable=f"{unknown} is not a known dtype")
    if isinstance(args[-1], dict) and (args[-1].get("conj") or args[-1].get("neg")):
        return Tensor(path, dtype, shape, (), unreadable="it is a conjugate or negated view of what is stored")
    if 0 in shape:
        return Tensor(path, dtype, shape, ())
    storage = archive.storages.get(key)
    span = 1 + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))
    if storage is None or (start + span) * dtype.size > storage.size:
        raise corrupt(file.name, f"holds less data than {name} needs")
    if math.prod(shape) > span + MOST_REPEATS:
        raise InputError(f"{file.name} expands {name} by more than {MOST_REPEATS:,} values")
    strides = tuple(step * dtype.size for step in steps)
    chunk = Chunk(
        Box.whole(shape), file.name, lambda: TensorLayout(file, storage.offset() + start * dtype.size, strides)
    )
    fastest = tuple(sorted(range(len(shape)), key=lambda axis: (steps[axis], -axis)))
    return Tensor(path, dtype, shape, (chunk,), fastest, (file.name, key, start, shape, strides))
