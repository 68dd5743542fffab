import itertools
import shutil

import pytest
import torch

from tapreport.analyze.weights import tensor
from tapreport.analyze.weights.diff import difference
from tests.analyze.weights import made, tiny


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def weights(cli):
    def run(*args):
        outcome = cli("weights", *args, "--json")
        assert "Traceback" not in outcome.err
        return outcome

    return run


@pytest.fixture
def diff(weights, tmp_path):
    """Compares two state dicts."""
    return lambda a, b, *args: weights("diff", made.pt(tmp_path / "a", a), made.pt(tmp_path / "b", b), *args)


@pytest.fixture
def small_tiles(monkeypatch):
    """Small tensors then take many tiles, as large ones do."""
    monkeypatch.setattr(tensor, "TILE_BYTES", 128)
    monkeypatch.setattr(difference, "TILE_BYTES", 256)


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def saved(originals, tmp_path):
    """A new copy of a tiny model's folder."""
    numbers = itertools.count()

    def copy(family="llama"):
        if not (originals / family).exists():
            tiny.build(family).save_pretrained(originals / family)
        return shutil.copytree(originals / family, tmp_path / f"{family}-{next(numbers)}")

    return copy
