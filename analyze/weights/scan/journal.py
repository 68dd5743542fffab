"""The CSV of a scan. A row is appended as each tensor finishes, so a killed scan can go on from there."""

import csv
import hashlib
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import printable
from tapreport.analyze.weights.files import as_text
from tapreport.analyze.weights.findings import note
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.tensor import Tensor, is_index

from .row import Row

COLUMNS = [field.name for field in fields(Row)]
_TEXT = ("tensor", "file", "dtype", "histogram")
_INDICES = ("shape", "bin_counts", *(name for name in COLUMNS if name.startswith("first_")))
_COUNTS = ("elements", "nan", "inf", "zeros", "large", "huge")


def cell(text: str) -> str:
    """One line, which a spreadsheet will not take for a formula. No two names get the same cell."""
    text = printable(text.replace("\\", "\\\\"))
    return (
        f"'{text}"
        if text.lstrip().startswith(("=", "+", "-", "@", "'", "\uff1d", "\uff0b", "\uff0d", "\uff20"))
        else text
    )


class Journal:
    def __init__(self, path: Path, weights: Weights, large: float) -> None:
        self._path, self._weights = path, weights
        # The rows are trusted only for the very files that they came from. This lies beside the table and not in it,
        # so that the tables of two copies are equal.
        self._source = path.with_name(f"{path.name}.source") if path.name else path
        files = [(file.name, file.size, file.version) for file in weights.files]
        self._stamp = hashlib.sha256(repr((files, large)).encode()).hexdigest()

    def resume(self) -> tuple[dict[str, Row], list[Finding]]:
        """The rows that need no scan. The file is left with just those."""
        with self._explained():
            lines, findings = self._earlier_lines()
            tensors = {cell(name): tensor for name, tensor in self._weights.stored.items()}
            rows = {row.tensor: row for line in lines if (row := _parse(line, tensors))}
            if lines:
                dropped = f" {len(lines) - len(rows):,} of its lines were cut or unreadable." * (len(lines) > len(rows))
                message = f"{len(rows):,} of {len(tensors):,} rows come from {as_text(str(self._path))}.{dropped}"
                findings.append(note("resumed", "resumed an earlier scan", message))
            partial = self._path.with_name(f"{self._path.name}.tmp")
            partial.write_bytes(_lines([COLUMNS, *map(_cells, rows.values())]))
            partial.replace(self._path)
            self._source.write_text(self._stamp)
        return rows, findings

    def append(self, row: Row) -> None:
        with self._explained(), self._path.open("ab") as file:
            file.write(_lines([_cells(row)]))

    def forbid_resuming(self) -> None:
        with self._explained():
            self._source.unlink()

    def _earlier_lines(self) -> tuple[list[str], list[Finding]]:
        if not self._path.exists():
            return [], []
        if not self._path.is_file():
            raise InputError(f"--csv {self._path} must be a regular file")
        header = ",".join(COLUMNS)
        with self._path.open(encoding="utf-8-sig", errors="replace") as file:
            first = next(filter(str.strip, iter(lambda: file.readline(4 * len(header)), "")), "")
            if not f"{header}\n".startswith(first.replace('"', "")):
                raise InputError(f"{self._path} exists and is not the CSV of a scan: give --csv another path")
            lines = [line for line in file if line.strip()]
        if not lines or (self._source.is_file() and self._source.read_bytes() == self._stamp.encode()):
            return lines, []
        old = next(old for number in range(1, 1 << 30) if not (old := Path(f"{self._path}.{number}")).exists())
        self._path.replace(old)
        message = f"{self._path} is not known to come from these files and this --large. It is kept as {old}."
        return [], [note("not_resumed", "started the scan again", as_text(message))]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}") from None


def _lines(rows: Iterable[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _cells(row: Row) -> list[str]:
    return [
        "" if value is None else cell(value) if name in _TEXT else json.dumps(value)
        for name, value in vars(row).items()
    ]


def _parse(line: str, tensors: dict[str, Tensor]) -> Row | None:
    """A cut row never parses, as its last cell ends with a bracket."""
    with suppress(csv.Error, LookupError, ValueError, RecursionError):
        cells = dict(zip(COLUMNS, next(csv.reader([line], strict=True)), strict=True))
        tensor = tensors[cells["tensor"]]
        values = {name: _value(name, text) for name, text in cells.items()}
        row = replace(Row(**values), tensor=tensor.name, file=tensor.file_at())
        firsts = [first for first in (row.first_nonfinite, row.first_huge, row.first_large) if first is not None]
        if (row.shape, row.dtype) == (tensor.shape, tensor.dtype.name) and all(
            len(i) == len(row.shape) for i in firsts
        ):
            return row
    return None


def _value(name: str, text: str) -> Any:
    if name in _TEXT:
        return text
    if not text and name not in ("shape", "bin_counts", *_COUNTS):
        return None
    value = json.loads(text)
    if name in _INDICES and is_index(value):
        return tuple(value)
    if name not in _INDICES and (is_index([value]) if name in _COUNTS else type(value) in (int, float)):
        return value if -(1 << 63) <= value < 1 << 64 else float(text)
    raise ValueError(name)
