import argparse
import json
import os
import pickle
import random
import shutil
import zipfile
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat

from tapreport.analyze.weights.dtypes import BY_NAME
from tapreport.analyze.weights.formats.discover import open_weights
from tapreport.analyze.weights.tiles import Box, tiles
from tests.analyze.weights import made
from tests.analyze.weights.made import FLOATS, FORMATS, FP8, INTEGERS, randn, small_model


def raw(tensor):
    return (
        tensor.contiguous().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy().tobytes()
    )


def read_back(path):
    tensors = open_weights(str(path)).tensors
    return {name: t.read(Box.whole(t.words)).tobytes() if t.elements else b"" for name, t in tensors.items()}


@pytest.mark.parametrize("save", FORMATS)
def test_every_dtype_reads_back_in_every_format(save, tmp_path):
    dtypes = [*FLOATS, *INTEGERS, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.complex64]
    if save is made.legacy:
        dtypes = [*FLOATS[:4], *INTEGERS[:5], *FP8]
    tensors = {str(dtype): torch.randint(256, (7, 32), dtype=torch.uint8).view(dtype) for dtype in dtypes}
    tensors |= {"bool": torch.rand(9) > 0.5, "scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    path = save(tmp_path / "w", tensors)
    assert read_back(path) == {name: raw(tensor) for name, tensor in tensors.items()}
    found = open_weights(str(path)).tensors
    assert {name: f"torch.{t.dtype.name}" for name, t in found.items()} == {n: str(t.dtype) for n, t in tensors.items()}


@pytest.mark.parametrize("dtype", [*FP8, torch.float8_e8m0fnu, torch.bfloat16, torch.float16], ids=str)
def test_every_code_decodes_as_torch_does(dtype):
    ours = BY_NAME[str(dtype).removeprefix("torch.")]
    codes = np.arange(1 << 8 * ours.size).astype(ours.word)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(ours.widen(codes), torch.from_numpy(codes).view(dtype).double().numpy())


@pytest.mark.parametrize("seed", range(5))
def test_any_box_of_any_view_of_one_storage(seed, tmp_path, small_tiles):
    rng, base = random.Random(seed), torch.randn(12, 10, 14)
    views = {
        "expanded": base[0, 0].expand(5, 14),
        "diagonal": base[3].diagonal(),
        "unfolded": base[1, 1].unfold(0, 4, 1),
    }
    for number in range(10):
        cut = tuple(slice(rng.randrange(4), rng.randrange(6, 11), rng.randrange(1, 4)) for _ in range(3))
        views[str(number)] = base[cut].permute(rng.sample(range(3), 3))
    for name, tensor in open_weights(str((made.pt if seed else made.legacy)(tmp_path / "w", views))).tensors.items():
        for box in [Box.whole(tensor.words), *tensor.tiles()]:
            expected = views[name][tuple(slice(at, at + n) for at, n in zip(box.start, box.size, strict=True))]
            assert tensor.read(box).tobytes() == raw(expected)


@pytest.mark.parametrize("seed", range(5))
def test_any_chunking(seed, tmp_path):
    rng = random.Random(seed)

    def split(box, depth):  # not a grid: each part is cut on an axis of its own
        axis = rng.randrange(len(box))
        start, stop = box[axis]
        if not depth or stop - start < 2:
            return [box]
        at = rng.randrange(start + 1, stop)
        halves = [[*box[:axis], part, *box[axis + 1 :]] for part in ((start, at), (at, stop))]
        return [piece for half in halves for piece in split(half, depth - 1)]

    tensors = {"a": randn(9, 11, 7), "b": randn(17, 23).T, "c": randn(40)}
    path = made.distributed(tmp_path / "w", tensors, lambda shape: split([(0, n) for n in shape], 4))
    assert read_back(path) == {name: raw(tensor) for name, tensor in tensors.items()}


def test_tiles_cover_each_element_once_within_their_budget():
    rng = random.Random(0)
    for _ in range(200):
        shape = tuple(rng.randrange(1, 12) for _ in range(rng.randrange(4)))
        orders = [tuple(rng.sample(range(len(shape)), len(shape))) for _ in range(rng.randrange(1, 3))]
        seen, budget = np.zeros(shape, int), rng.randrange(1, 200)
        for box in tiles(shape, orders, budget):
            assert box.volume <= budget
            seen[tuple(slice(at, at + n) for at, n in zip(box.start, box.size, strict=True))] += 1
        assert (seen == 1).all()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_nested_files_name_tensors_by_path_and_count_the_rest(protocol, tmp_path):
    loop = {"w": randn(2)}
    loop["again"] = loop
    value = {
        "model": OrderedDict(w=torch.nn.Parameter(randn(3)), _extra_state=torch.zeros(4, dtype=torch.uint8)),
        "list": [randn(1), (randn(2), "text")],
        "by_id": defaultdict(dict, {0: {"m": randn(4)}}),
        "module": torch.nn.Sequential(torch.nn.Linear(2, 2)),
        "args": argparse.Namespace(lr=0.1, tags={"a"}, path=tmp_path),
        "array": np.arange(3),
        "bytes": b"\0\1",
        "loop": loop,
    }
    found = open_weights(str(made.pt(tmp_path / "w", value, pickle_protocol=protocol)))
    assert [*found.tensors] == [
        "model.w",
        "list.0",
        "list.1.0",
        "by_id.0.m",
        "module.0.weight",
        "module.0.bias",
        "loop.w",
    ]
    assert found.skipped == 5


def test_keys_that_join_to_one_name_are_both_read(weights, tmp_path):
    path = made.pt(tmp_path / "w", {"a.b": randn(2), "a": {"b": torch.tensor([torch.nan])}})
    assert [finding["tensor"] for finding in weights("scan", path).faults] == ["a.b#1"]


def test_no_pickle_runs_code(weights, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    tensors = {"w": randn(4, 4)}
    folder = made.distributed(tmp_path / "dcp", tensors)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.planner_data = Payload()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    made.pt(folder / "common.pt", {"args": Payload()})
    for path in (
        folder,
        *(save(tmp_path / save.__name__, tensors | {"x": Payload()}) for save in (made.pt, made.legacy)),
    ):
        outcome = weights("scan", path)
        assert (outcome.code, outcome.json["parameters"]) == (0, 16)
    assert not (tmp_path / "ran").exists()


def test_tensors_that_cannot_be_read_are_not_called_clean(weights, tmp_path):
    odd = {"s": torch.eye(3).to_sparse(), "m": torch.zeros(2, device="meta"), "c": torch.tensor([1j]).conj()}
    path = made.pt(tmp_path / "w", {"w": randn(2)} | odd)
    for args in (["scan"], ["verify", "--scan-finite"], ["diff", path]):
        outcome = weights(*args, path)
        assert (outcome.code, {finding["tensor"] for finding in outcome.findings}) == (3, set(odd))


def test_a_file_without_tensors_is_inconclusive(weights, tmp_path):
    path = made.pt(tmp_path / "w", {"step": 3})
    assert [weights(*args, path).code for args in (["verify"], ["scan"], ["diff", path])] == [3, 3, 3]


def test_a_missing_bin_means_the_safetensors_beside_it(weights, tmp_path):
    for folder in (made.export(tmp_path / "one", small_model()), made.sharded(tmp_path / "many", small_model())):
        outcome = weights("scan", folder / "pytorch_model.bin")
        assert (outcome.code, len(outcome.json["tensors"])) == (0, 6)
        assert "model.safetensors" in outcome.findings[0]["message"]


def test_a_folder_means_its_model_and_names_the_other_files(weights, tmp_path):
    folder = made.export(tmp_path / "w", small_model())
    made.pt(folder / "pytorch_model.bin", {"old": randn(2)})
    made.pt(folder / "optimizer.pt", {"state": randn(2)})
    outcome = weights("verify", folder)
    assert (outcome.code, outcome.json["tensors"], outcome.kinds) == (0, 6, ["other_files"])
    assert "pytorch_model.bin" in outcome.findings[0]["message"]


def test_megatrons_tracker_file_is_followed(tmp_path):
    made.distributed(tmp_path / "iter_0000020", {"w": randn(4)})
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("20\r\n")
    assert [*read_back(tmp_path)] == ["w"]


def test_distributed_checkpoints_in_safetensors(tmp_path):
    tensors = {"a": randn(4, 6), "b": randn(5)}
    whole = {"cut": lambda shape: [[(0, n) for n in shape]], "serialization_format": SerializationFormat.SAFETENSORS}
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "hf"), save_distributed=True))
    for path in (made.distributed(tmp_path / "dcp", tensors, **whole), tmp_path / "hf"):
        assert read_back(path) == {name: raw(tensor) for name, tensor in tensors.items()}


def test_chunks_in_several_safetensors_files_are_joined(tmp_path):
    w = randn(4, 6)
    for rank, (start, stop) in enumerate([(0, 2), (2, 6)]):
        metadata = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [0, start]}})}
        name = f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file({"w": w[:, start:stop].contiguous()}, tmp_path / name, metadata)
    assert read_back(tmp_path) == {"w": raw(w)}


def test_a_save_without_collectives(tmp_path):
    w = randn(4, 6)
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"w": w}, checkpoint_id=tmp_path, use_collectives=False)
    assert (tmp_path / "__0.metadata").exists() and read_back(tmp_path) == {"w": raw(w)}


def test_paths_that_are_not_weights_are_refused(weights, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "empty").mkdir()
    for name in ("a", "b"):
        made.pt(tmp_path / "two" / f"{name}.pt", {"w": randn(2)})
    with (
        zipfile.ZipFile(tmp_path / "two/a.pt") as old,
        zipfile.ZipFile(tmp_path / "z.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    shutil.copy(tmp_path / "two/a.pt", tmp_path / "__0_0.distcp")
    os.mkfifo(tmp_path / "pipe.pt")
    for name, cause in {
        "nowhere": "does not exist",
        "pytorch_model.bin": "does not exist",
        "notes.txt": "is not safetensors",
        "empty": "It is empty",
        "two": "a.pt and b.pt",
        "z.pt": "compression",
        "__0_0.distcp": "give its folder",
        "pipe.pt": "regular file",
    }.items():
        outcome = weights("verify", tmp_path / name)
        assert outcome.code == 2 and cause in outcome.err, name
