"""Weight files, written by the real libraries."""

import itertools
import json
import warnings

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, *FP8]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def small_model():
    return {
        "model.embed_tokens.weight": randn(21, 8),
        "model.layers.0.mlp.up_proj.weight": randn(13, 8),
        "model.layers.0.mlp.gate_proj.weight": randn(13, 8),
        "model.layers.0.self_attn.o_proj.weight": randn(8, 8),
        "model.norm.weight": randn(8),
        "lm_head.weight": randn(21, 8),
    }


def safetensors(path, tensors):
    path = path.with_suffix(".safetensors")
    path.parent.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
    return path


def pt(path, value, **options):
    path = path if path.suffix else path.with_suffix(".pt")
    path.parent.mkdir(exist_ok=True)
    torch.save(value, path, **options)
    return path


def legacy(path, value):
    return pt(path, value, _use_new_zipfile_serialization=False)


def export(folder, tensors, config=None, shards=1, name="model.safetensors"):
    """A Hugging Face folder."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config or {}))
    stem, suffix = name.split(".")
    files = [f"{stem}-{number + 1:05}-of-{shards:05}.{suffix}" for number in range(shards)] if shards > 1 else [name]
    where = dict(zip(tensors, itertools.cycle(files)))
    for file in files:
        save = safetensors if suffix == "safetensors" else pt
        save(folder / file, {key: tensor for key, tensor in tensors.items() if where[key] == file})
    if shards > 1:
        (folder / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": where}, indent=2))
    return folder


def sharded(folder, tensors):
    return export(folder, tensors, shards=3)


def sharded_bin(folder, tensors):
    return export(folder, tensors, shards=3, name="pytorch_model.bin")


def uneven_grid(shape):
    """Two pieces on each axis that is long enough, as (start, stop) for each axis."""
    return itertools.product(*([(0, n // 3), (n // 3, n)] if n > 2 else [(0, n)] for n in shape))


class _Chunker(dcp.DefaultSavePlanner):
    """Has one process write the chunks that many ranks would."""

    def __init__(self, cut):
        super().__init__()
        self.cut = cut

    def create_local_plan(self):
        plan = super().create_local_plan()
        self.plan = SavePlan([piece for item in plan.items for piece in self._pieces(item)], None, plan.planner_data)
        return self.plan

    def _pieces(self, item):
        if item.tensor_data is None:
            yield item
            return
        tensor = self.state_dict[item.index.fqn]
        for box in self.cut(tensor.shape):
            chunk = ChunkStorageMetadata(torch.Size(a for a, _ in box), torch.Size(b - a for a, b in box))
            data = TensorWriteData(chunk, TensorProperties.create_from_tensor(tensor), tensor.shape)
            yield WriteItem(MetadataIndex(item.index.fqn, chunk.offsets), WriteItemType.SHARD, tensor_data=data)

    def resolve_data(self, item):
        if item.tensor_data is None:
            return super().resolve_data(item)
        chunk = item.tensor_data.chunk
        box = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
        return self.state_dict[item.index.fqn][box]


def distributed(folder, state, cut=uneven_grid, **options):
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        writer = dcp.FileSystemWriter(folder, thread_count=2, sync_files=False, **options)
        dcp.save(state, storage_writer=writer, planner=_Chunker(cut), no_dist=True)
    return folder


FORMATS = [safetensors, sharded, sharded_bin, pt, legacy, distributed]


def cut_short(path, by):
    path.write_bytes(path.read_bytes()[:-by])
