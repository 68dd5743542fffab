"""A tap's header, from a vLLM worker's configuration."""

import importlib.metadata
import socket
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson
import torch
import vllm

from tapreport.hooks.common.decoder_layer import experts_per_token
from tapreport.tap.format.hashing import digest
from tapreport.tap.format.records import Coordinates, Header
from tapreport.tap.settings import Settings

from .support import PLAIN_CACHE_DTYPES


def identify(worker: Any, settings: Settings) -> Header:
    """The part that any vLLM can give. It has no checkpoints."""
    config = worker.vllm_config
    model, parallel = config.model_config, config.parallel_config
    tp, pp = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    external = parallel.distributed_executor_backend == "external_launcher"
    # Dense data-parallel workers all have data_parallel_rank 0.
    dp = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
    if external:  # its ranks count across replicas
        dp = worker.rank // (tp * pp)
    coords = Coordinates(tp=worker.rank % tp, pp=worker.rank // tp % pp, dp=dp)
    sizes = Coordinates(tp=tp, pp=pp, dp=max(parallel.data_parallel_size, dp + 1))
    return Header(
        run=_run_id(config.instance_id),
        run_is_per_host=external or sizes.dp > 1 or getattr(parallel, "nnodes", 1) > 1,
        started=time.time(),
        rank=(coords.dp * pp + coords.pp) * tp + coords.tp,
        coords=coords,
        sizes=sizes,
        level=settings.level_name,
        model=_locate(model.model),
        tokenizer=None if model.skip_tokenizer_init else _locate(model.tokenizer),
        dtype=str(model.dtype).removeprefix("torch."),
        device=worker.device.type,
        checkpoints=[],
        versions={
            "tapreport": importlib.metadata.version("tapreport"),
            "vllm": vllm.__version__,
            "torch": str(torch.__version__),
        },
        engine={"name": "vllm"},
        host=socket.gethostname(),
        settings=settings.describe(),
    )


def engine_facts(runner: Any) -> dict[str, Any]:
    """The header fields that depend on how the engine is set up. Some settle only in warm-up."""
    config = runner.vllm_config
    model, cache, compilation = config.model_config, config.cache_config, config.compilation_config
    return {
        "quantized": bool(model.quantization) or cache.cache_dtype not in PLAIN_CACHE_DTYPES,
        "moe": bool(model.is_moe),
        "speculative": config.speculative_config is not None,
        "engine": {
            "name": "vllm",
            "model_class": type(runner.model).__name__,
            "revision": model.revision,
            "quantization": model.quantization,
            "cache_dtype": cache.cache_dtype,
            "block_size": cache.block_size,
            "prefix_caching": cache.enable_prefix_caching,
            "async_scheduling": config.scheduler_config.async_scheduling,
            "speculation": getattr(config.speculative_config, "method", None),
            "compile_mode": getattr(compilation.mode, "name", str(compilation.mode)),
            "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
            "attention_backend": ",".join(sorted({g.backend.get_name() for gs in runner.attn_groups for g in gs})),
            "experts_per_token": experts_per_token(model.hf_text_config),
            "logprobs_mode": model.logprobs_mode,
            "kv_connector": getattr(config.kv_transfer_config, "kv_connector", None),
            "hf_overrides": _if_plain(model.hf_overrides),
            "graph_mode": compilation.cudagraph_mode.name,
        },
    }


def _if_plain(value: Any) -> Any:
    """Overrides may be a function."""
    try:
        return orjson.loads(orjson.dumps(value)) or None
    except TypeError:
        return None


def _run_id(instance_id: str) -> str:
    """vLLM gives all workers of one launch the same instance id: the time in nanoseconds."""
    stamp = instance_id.partition("_dp")[0]
    suffix = f"{digest(stamp.encode()):016x}"
    if len(stamp) == 19 and stamp.isdigit():
        return f"{datetime.fromtimestamp(int(stamp) / 1e9, UTC):%Y%m%d-%H%M%S}-{suffix[:4]}"
    return suffix


def _locate(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).exists() else name
