"""Opens the paths of one command, on every rank."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from tapreport.analyze.result.errors import BAD_INPUT, InputError

from .formats.discover import open_weights
from .inventory import Weights
from .process_group import ProcessGroup
from .work import Workers


@contextmanager
def opened(*paths: str) -> Iterator[tuple[Workers, list[Weights]]]:
    ranks = ProcessGroup()
    try:
        sides = ranks.agree(lambda: [open_weights(path) for path in paths], _digest)
        yield Workers(ranks, any(side.folder.remote for side in sides)), sides
    except InputError:
        if ranks.rank:  # rank 0 says why
            raise typer.Exit(BAD_INPUT) from None
        raise
    ranks.leave_together()


def _digest(sides: list[Weights]) -> str:
    tensors = [(name, tensor.dtype.name, tensor.words) for side in sides for name, tensor in side.tensors.items()]
    files = [(file.name, file.size) for side in sides for file in side.files]
    return hashlib.sha256(repr((tensors, files, [side.config.values for side in sides])).encode()).hexdigest()
