"""What the tap keeps of a request that vLLM's scheduler admits."""

from typing import Any

from tapreport.tap.format.records import Media, NewRequest

_SETTINGS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "min_tokens",
    "max_tokens",
)
_MASKS = ("logit_bias", "allowed_token_ids", "bad_words", "structured_outputs")


class RequestReader:
    def __init__(self, runner: Any) -> None:
        # Custom samplers, and some ways to verify drafts, pass over the argmax on purpose.
        method = getattr(runner.speculative_config, "rejection_sample_method", "standard")
        self._plain_sampler = type(runner.sampler).__name__ == "Sampler" and method in ("standard", "block")
        # In these models a row also depends on later tokens of the prompt, or on where the prompt ends.
        self.whole_prompt = bool(
            getattr(runner.model_config, "is_mm_prefix_lm", False)
            or getattr(runner.model_config, "rswa_window", None)
            or any(type(module).__name__ == "PrefillPrefixLMAttention" for module in runner.model.modules())
        )

    def describe(self, request: Any) -> NewRequest:
        params, adapter = request.sampling_params, request.lora_request
        forced = getattr(params, "trace_decode_token_ids", None) is not None
        return NewRequest(
            req=request.req_id,
            tokens=list(request.prefill_token_ids),  # a copy: an in-process scheduler goes on appending to it
            prompt_len=request.prompt_len,
            cached=request.num_computed_tokens,
            greedy=self._plain_sampler and not forced and params.temperature == 0,
            sampling={
                **{name: getattr(params, name, None) for name in _SETTINGS},
                "masks": [name for name in _MASKS if getattr(params, name, None)],
            },
            adapter=adapter and f"{adapter.lora_name}:{adapter.lora_path}",
            media=[Media(item.mm_position.offset, item.identifier) for item in request.mm_features or ()],
        )
