"""Folders with a file for each rank. DTensors are torch's own; the rest follow each trainer's source."""

import argparse
import itertools
import math
import shutil
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.analyze.weights import made, tiny
from tests.analyze.weights.made import randn, small_model
from tests.analyze.weights.tiny import found

UP = "model.layers.0.mlp.up_proj.weight"


@contextmanager
def as_rank(rank, size):
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def verl(root, tensors, shape=(3,), placements=(Shard(0),)):  # noqa: B008
    actor, size = root / "global_step_20" / "actor", math.prod(shape)
    actor.mkdir(parents=True)
    (root / "latest_checkpointed_iteration.txt").write_text("20")
    for rank in range(size):
        with as_rank(rank, size):
            mesh = init_device_mesh("cpu", shape)
            state = {
                name: distribute_tensor(
                    t, mesh, placements if t.ndim > 1 else [Shard(0)] * len(shape), src_data_rank=None
                )
                for name, t in tensors.items()
            }
            made.pt(actor / f"model_world_size_{size}_rank_{rank}.pt", state | {"rotary_emb.inv_freq": torch.ones(4)})
            made.pt(actor / f"optim_world_size_{size}_rank_{rank}.pt", {"state": {0: {"exp_avg": state[UP]}}})
    return actor


def assert_each_loss_is_named(weights, root, files):
    assert files
    for file in files:
        data = file.read_bytes()
        file.unlink()
        (finding,) = weights("verify", root).faults
        assert finding["kind"] == "missing_shard" and str(file).endswith(finding["file"])
        file.write_bytes(data)


@pytest.mark.parametrize(
    ("shape", "placements"),
    [
        ((3,), [Shard(0)]),
        ((2, 2), [Replicate(), Shard(0)]),
        ((2, 2), [Shard(0), Shard(1)]),
        ((2, 2), [_StridedShard(0, split_factor=2), Shard(0)]),
    ],
)
def test_dtensors_are_joined_by_their_placements(weights, tmp_path, shape, placements):
    tensors = small_model() | {"short.weight": randn(1, 8)} if len(shape) == 1 else {UP: randn(12, 6), "b": randn(8)}
    actor = verl(tmp_path / "run", tensors, shape, placements)
    outcome = weights("diff", tmp_path / "run", made.safetensors(tmp_path / "hf", tensors))
    assert (outcome.code, outcome.json["tensors_compared"]) == (0, len(tensors))
    assert weights("verify", actor.parent, "--scan-finite").kinds == []
    assert weights("scan", next(actor.glob("model*"))).kinds == ["one_rank"]
    assert_each_loss_is_named(weights, actor, sorted(actor.iterdir()))


def test_a_nan_in_any_ranks_part_or_replica(weights, tmp_path):
    bad = randn(12, 6)
    bad[9, 2] = torch.nan
    good, broken = (
        verl(tmp_path / n, {UP: w}, (2, 2), [Replicate(), Shard(0)])
        for n, w in zip("ab", (bad.nan_to_num(), bad), strict=True)
    )
    assert weights("scan", broken).faults[0]["evidence"]["index"] == [9, 2]
    shutil.copy(broken / "model_world_size_4_rank_3.pt", good)
    assert [finding["file"] for finding in weights("scan", good).faults] == ["model_world_size_4_rank_3.pt"]


@pytest.mark.slow
def test_verls_weights_are_held_to_its_config(weights, saved, tmp_path):
    folder = saved()
    actor = verl(tmp_path / "run", tiny.tensors(folder))
    (folder / "model.safetensors").unlink()
    folder.rename(actor / "huggingface")
    assert weights("verify", actor).rows["layers"] == 3
    tiny.configure(actor / "huggingface", num_hidden_layers=4)
    assert weights("verify", actor).kinds == ["missing_layer"]


@pytest.mark.slow
def test_torchs_sharded_safetensors(weights, saved, tmp_path):
    tensors = tiny.tensors(saved())
    for rank in range(3):
        with as_rank(rank, 3):
            mesh = init_device_mesh("cpu", (3,))
            state = {name: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for name, t in tensors.items()}
            planner, writer = (
                dcp.DefaultSavePlanner(),
                dcp.HuggingFaceStorageWriter(str(tmp_path / "w"), save_distributed=True),
            )
            planner.set_up_planner(state)
            plans = writer.prepare_global_plan([writer.prepare_local_plan(planner.create_local_plan())] * 3)
            writer.write_data(plans[rank], planner).wait()
    assert weights("diff", tmp_path / "w", saved()).code == weights("verify", tmp_path / "w").code == 0
    for file in sorted((tmp_path / "w").iterdir()):
        file.rename(tmp_path / "aside")
        assert weights("verify", tmp_path / "w").first("kind", "file") == ("missing_shard", file.name)
        (tmp_path / "aside").rename(file)


def deepspeed(root, tensors, stage, ranks=3):
    """The first parameter is frozen, the last is tied to it, and the others are in two groups."""
    (folder := root / "global_step1").mkdir(parents=True)
    (root / "latest").write_text("global_step1")
    frozen, *trained, tied = tensors
    groups = [trained[:2], trained[2:]]

    def part(name, rank):
        flat = tensors[name].flatten()
        return torch.cat([flat, flat.new_zeros(-len(flat) % ranks)]).chunk(ranks)[rank].clone()

    for rank in range(ranks):
        state = {
            "module": tensors if stage < 3 else {name: torch.zeros(0) for name in tensors},
            "param_shapes": [{name: tensors[name].shape for name in group} for group in groups],
            "frozen_param_shapes": {frozen: tensors[frozen].shape},
            "frozen_param_fragments": {frozen: part(frozen, rank)} if stage == 3 else {},
            "shared_params": {tied: frozen},
            "dp_world_size": ranks,
            "mp_world_size": 1,
            "ds_version": "0.16.0",
        }
        flat = [torch.cat([part(name, rank) for name in group]) for group in groups]
        optimizer = {"fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups": flat}
        optimizer["partition_count"] = ranks if stage == 3 else [ranks] * 2
        made.pt(folder / f"{f'zero_pp_rank_{rank}_' * (stage == 3)}mp_rank_00_model_states.pt", state)
        made.pt(folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", {"optimizer_state_dict": optimizer})
    return folder


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed(weights, tmp_path, stage, small_tiles):
    tensors = {"conv.weight": randn(5, 2, 7), "gain": randn()} | small_model()
    tensors = {"model.embed_tokens.weight": tensors["model.embed_tokens.weight"]} | tensors
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    folder = deepspeed(tmp_path / "run", tensors, stage)
    outcome = weights("diff", tmp_path / "run", made.safetensors(tmp_path / "hf", tensors))
    assert (outcome.code, outcome.json["tensors_compared"]) == (0, 8)
    assert weights("verify", tmp_path / "run", "--scan-finite").kinds == []
    assert weights("scan", next(folder.glob("*model_states.pt"))).code == (3 if stage == 3 else 0)
    assert_each_loss_is_named(weights, tmp_path / "run", sorted(folder.iterdir()))
    tensors[UP][11, 5] = torch.inf
    (finding,) = weights("scan", deepspeed(tmp_path / "bad", tensors, stage)).faults
    assert finding["tensor"].endswith(UP) and finding["evidence"]["index"] == [11, 5]


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_folder_beside_an_export(weights, tmp_path, stage):
    folder = deepspeed(made.export(tmp_path / "w", small_model()), small_model(), stage)
    assert weights("verify", folder.parent).kinds == []
    assert_each_loss_is_named(weights, folder.parent, sorted(folder.glob("bf16*")))


def megatron_rank(whole, layers, tp, ep, sizes):
    """One rank's model chunk, which numbers its layers and experts from 0."""
    chunk = {}
    for name, tensor in whole.items():
        parts = name.split(".")
        if "layers" in parts:
            if int(parts[2]) not in layers:
                continue
            parts[2] = str(layers.index(int(parts[2])))
        elif ("embedding" in name) != (0 in layers) or not {0, 3} & set(layers):
            continue
        if "local_experts" in parts:
            if int(parts[6]) // (4 // sizes[2]) != ep:
                continue
            parts[6] = str(int(parts[6]) % (4 // sizes[2]))
        if "fc1" in name:
            tensor = torch.cat([half.chunk(sizes[0])[tp] for half in tensor.chunk(2)])
        elif tensor.ndim > 1 and "router" not in name:
            tensor = tensor.chunk(sizes[0], int("fc2" in name or "linear_proj" in name))[tp]
        chunk[".".join(parts)] = tensor.clone()
    return chunk


@pytest.mark.parametrize(("sizes", "is_virtual"), [((2, 1, 1), False), ((1, 1, 2), False), ((2, 2, 2), True)])
def test_megatrons_rank_folders(weights, tmp_path, sizes, is_virtual):
    whole = {"embedding.word_embeddings.weight": randn(16, 6)}
    for layer in range(4):
        shapes = {"self_attention.linear_qkv": (12, 6), "self_attention.linear_proj": (6, 4), "mlp.router": (4, 6)}
        for expert in range(4):
            shapes |= {f"mlp.experts.local_experts.{expert}.linear_fc{n}": s for n, s in ((1, (16, 6)), (2, (6, 8)))}
        whole |= {f"decoder.layers.{layer}.{name}.weight": randn(*shape) for name, shape in shapes.items()}
        whole[f"decoder.layers.{layer}.input_layernorm.weight"] = randn(6)
    whole |= {"output_layer.weight": randn(16, 6)} if is_virtual else {}
    kinds = [f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")]
    args = argparse.Namespace(**dict(zip(kinds, sizes, strict=True)))
    (root := tmp_path / "release").mkdir()
    for tp, pp, ep in itertools.product(*map(range, sizes)):
        stages = {"model0": [pp], "model1": [2 + pp]} if is_virtual else {"model": [0, 1, 2, 3]}
        state = {key: megatron_rank(whole, layers, tp, ep, sizes) for key, layers in stages.items()}
        name = f"mp_rank_{tp:02}" + f"_{pp:03}" * (sizes[1] > 1) + f"_{ep:03}" * (sizes[2] > 1)
        made.pt(root / name / "model_optim_rng.pt", state | {"args": args})
    outcome = weights("diff", root, made.distributed(tmp_path / "whole", whole))
    assert (outcome.code, outcome.json["tensors_compared"]) == (0, len(whole))
    assert found(weights("verify", root, "--scan-finite")) == []
    assert_each_loss_is_named(weights, root, sorted(root.glob("*/*.pt")))
