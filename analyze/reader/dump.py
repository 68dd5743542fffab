"""Loads a dump, ours or another recorder's, without running any code in it."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tapreport.analyze.result.errors import InputError, refuse_newer_format
from tapreport.tap.format.codec import decode
from tapreport.tap.format.records import Checkpoint
from tapreport.tap.format.types import Floats

from .archive import containing_archive, members


@dataclass(frozen=True)
class Dump:
    path: Path
    rows: list[dict[str, Any]]
    tensors: dict[str, Any]  # in execution order
    declared: dict[str, Checkpoint]  # empty for another recorder's dump
    absent: dict[str, Any]  # by checkpoint, the rows that it was not taken for
    rank: int | None
    step: int | None
    extra: dict[str, Any]  # empty for another recorder's dump

    def matrix(self, name: str, rows: list[int]) -> Floats | None:
        vectors = [self.vector(name, row) for row in rows]
        found = [vector for vector in vectors if vector is not None]
        return torch.stack(found).double().numpy() if found and len(found) == len(rows) else None

    def vector(self, name: str, row: int) -> Tensor | None:
        tensor = self.tensors.get(name)
        if not isinstance(tensor, Tensor) or tensor.shape[:1] != (len(self.rows),) or row in self.absent.get(name, ()):
            return None
        return tensor[row].detach().reshape(-1)


def _is_dump(name: str) -> bool:
    return name.endswith(".pt")


def load_dump(path: Path) -> Dump:
    archive = None if path.exists() else containing_archive(path)
    if not (file := members(archive, _is_dump).get(path, path) if archive else path).is_file():
        raise InputError(f"{path} {'is a folder, not a dump' if path.is_dir() else 'does not exist'}")
    try:
        data = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} is not a dump: it holds something other than tensors and plain data") from None
    except Exception as error:  # torch raises many kinds for a damaged file
        raise InputError(
            f"{path} is damaged or is not a dump: {str(error).partition('.')[0] or 'it is empty'}"
        ) from None
    try:
        return _check(path, data)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError):
        raise InputError(f"{path} is not a dump: it needs `rows` that each have a `pos`, and `cps`") from None


def _check(path: Path, data: Any) -> Dump:
    extra = data.get("extra") if isinstance(data.get("extra"), dict) else {}
    ours = isinstance(extra.get("format"), int)
    refuse_newer_format(path, extra.get("format"))
    plain = (str, int, float, type(None))
    rows = [
        {str(name): value for name, value in row.items() if isinstance(value, plain)}
        | {"pos": int(row["pos"]), "req": str(row.get("req", ""))}
        for row in data["rows"]
    ]
    declared = [decode(Checkpoint, fields) for fields in extra["checkpoints"]] if ours else []
    return Dump(
        path,
        rows,
        {str(name): tensor for name, tensor in data["cps"].items()},
        {checkpoint.name: checkpoint for checkpoint in declared},
        dict(extra["absent"]) if ours else {},
        extra.get("rank") if ours else None,
        extra.get("step") if ours else None,
        extra if ours else {},
    )
