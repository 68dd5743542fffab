"""What only a GPU runs, against the installed vLLM's own classes. test_families.py calls `check` inside an engine."""

import inspect
import sys
from copy import copy
from dataclasses import MISSING, fields, replace
from importlib import import_module
from unittest.mock import MagicMock, patch

import torch
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLAPrefillMetadata
from vllm.models.glm5next.nvidia import sparse_indexer
from vllm.v1.attention.backends.mla.flashinfer_mla_sparse_sm90 import FlashInferMLASparseSM90Metadata
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

from tapreport.hooks.vllm.families import gdn, glm5next, kda, sparse
from tapreport.hooks.vllm.families.context import VllmLayerContext

SPECIALIZED = "vllm.models.glm5next.nvidia.specialized_decode"
CUDA_ONLY = ["cuda", "cuda.bindings", "cuda.bindings.driver", "cutlass", "cutlass.cute"]
CUDA_ONLY += [f"{SPECIALIZED}.{name}" for name in ("gemm", "shared_expert", "cutedsl.host", "cutedsl.primitives")]


def blank(kind, **given):
    required = {f.name: None for f in fields(kind) if f.default is MISSING and f.default_factory is MISSING}
    return kind(**required | given)


def parameters(function):
    return list(inspect.signature(function).parameters)


def parts(family, context):
    assert family.covers(context.module)
    found = family.points(context)
    assert found.uncovered == []
    return " ".join(checkpoint.name.removeprefix("L0.") for checkpoint in found.checkpoints)


def check_fused_kernels(context):
    """Each applies the norm too. The GLM-5.3 mixer in `context` lends its sizes to the other classes."""
    mixer = copy(context.module)
    mixer.kda_decode_backend = "flashinfer"
    assert parts(kda, replace(context, module=mixer)) == "kda.qkv kda.gate kda.beta conv state kda.normed"

    def like_mixer(path, name, **attributes):
        other = object.__new__(getattr(import_module(path), name))
        vars(other).update(vars(mixer), get_state_shape=mixer.get_state_shape, **attributes)
        return replace(context, module=other)

    layers = "vllm.model_executor.layers.mamba.gdn"
    kimi = like_mixer(f"{layers}.kimi_gdn_linear_attn", "KimiGatedDeltaNetAttention")
    assert parts(kda, kimi) == "kda.qkv kda.gate kda.beta conv state kda.normed"
    fused = {"num_v_heads": 2, "enable_fused_gdn_spec_decode": True}
    qwen = like_mixer(f"{layers}.qwen_gdn_linear_attn", "QwenGatedDeltaNetAttention", **fused)
    assert "self.enable_fused_gdn_spec_decode = " in inspect.getsource(type(qwen.module))
    assert parts(gdn, qwen) == "gdn.qkv gdn.gates conv state gdn.normed"


def check_plans(state):
    """`state` is a real `_SM90State`. A mixed batch has one for its decodes and another for its prefills."""
    second = copy(state)
    second._lens_cpu, second._qo_cpu = state._lens_cpu.clone(), state._qo_cpu.clone()
    state._plan(2, torch.tensor([7, 9]))
    second._plan(3, torch.tensor([1, 2, 3]))
    for prefill_state, planned in [(state, [7, 9]), (second, [7, 9, 1, 2, 3])]:
        metadata = blank(FlashInferMLASparseSM90Metadata, state=state, prefill_state=prefill_state)
        assert sparse._planned(metadata).tolist() == planned


def check_unused_choices():
    metadata = blank(FlashInferMLASparseSM90Metadata)
    assert sparse._buffer_is_in_use(metadata)
    assert not sparse._buffer_is_in_use(replace(metadata, shardq=object()))
    prefills = {route: blank(SparseMLAPrefillMetadata, route=route) for route in SparseMLAPrefillRoute}
    reading = [route for route, each in prefills.items() if sparse._buffer_is_in_use(replace(metadata, prefill=each))]
    assert reading == [SparseMLAPrefillRoute.SPARSE_MQA]
    stage = object.__new__(import_module(f"{SPECIALIZED}.kpool").KpoolStage)
    with patch.object(sparse_indexer, "SPECIALIZED_KPOOL", stage):
        assert sparse._buffer_is_in_use(metadata)
        with import_module(f"{SPECIALIZED}.linear").planned_step():
            assert not sparse._buffer_is_in_use(metadata)


def check_reduced_boundary():
    real = import_module(f"{SPECIALIZED}.runtime.decode").SpecializedDecode.reduced_boundary
    assert parameters(glm5next._after_reducing)[1:7] == parameters(real)[1:7]


def check(llm):
    runner = llm.collective_rpc(lambda worker: worker.model_runner)[0]
    check_fused_kernels(
        VllmLayerContext(runner.model.model.layers[0].self_attn, 0, "ops", 0, 1, False, runner.vllm_config)
    )
    builders = (group.get_metadata_builder() for groups in runner.attn_groups for group in groups)
    check_plans(next(builder.state for builder in builders if hasattr(builder, "state")))
    with patch.dict(sys.modules, {name: MagicMock() for name in CUDA_ONLY}):
        check_unused_choices()
        check_reduced_boundary()
    print("the seams fit")
