"""What this vLLM, as it is configured, lets the tap record."""

from typing import Any

import vllm

SUPPORTED_VERSIONS = ("0.32", "0.35")  # compat.py has their differences
PLAIN_CACHE_DTYPES = ("auto", "float16", "bfloat16")
_V2_RUNNER = "vllm.v1.worker.gpu.model_runner"
_NEEDED = (
    "execute_model",
    "add_requests",
    "prepare_inputs",
    "postprocess_sampled",
    "execute_model_state",
    "req_states",
)


def refusal(runner: Any) -> str | None:
    """Why nothing can be recorded, if that is so."""
    if not any(base.__module__ == _V2_RUNNER for base in type(runner).__mro__):
        name = f"{type(runner).__module__}.{type(runner).__name__}"
        return f"the model runner {name} of vLLM {vllm.__version__} is unsupported: the tap needs the V2 GPU runner"
    if missing := [name for name in _NEEDED if not hasattr(runner, name)]:
        return f"vLLM {vllm.__version__} is unsupported: its model runner has no {', '.join(missing)}"
    model, parallel = runner.model_config, runner.parallel_config
    unsupported = {
        "pooling models": model.runner_type != "generate",
        "encoder-decoder models": model.is_encoder_decoder,
        "diffusion models": model.is_diffusion,
        "micro-batched steps (dual-batch overlap)": parallel.use_ubatching,
        "context-parallel runs": max(parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size) > 1,
        "prefills that skip layers (--kv-sharing-fast-prefill)": runner.cache_config.kv_sharing_fast_prefill,
        "adaptively verified drafts": getattr(runner.speculative_config, "enable_adaptive_verification", False),
    }
    return next((f"{what} are unsupported" for what, applies in unsupported.items() if applies), None)


def version_warning() -> str | None:
    if vllm.__version__.startswith(tuple(f"{version}." for version in SUPPORTED_VERSIONS)):
        return None
    return (
        f"vLLM {vllm.__version__} is unsupported (the tap is tested on {' and '.join(SUPPORTED_VERSIONS)}). "
        "Its runner looks the same, so the tap records it, but treat findings with care"
    )
