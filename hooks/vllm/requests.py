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
    "logprobs",
)
_MASKS = ("logit_bias", "allowed_token_ids", "bad_words", "structured_outputs")
_BUILT_IN_PROCESSORS = 3  # biases, penalties and bad words


class RequestReader:
    def __init__(self, runner: Any) -> None:
        # Custom samplers, and some ways to verify drafts, pass over the argmax on purpose.
        method = getattr(runner.speculative_config, "rejection_sample_method", "standard")
        self._plain_sampler = type(runner.sampler).__name__ == "Sampler" and method in ("standard", "block")
        has_own = {
            "logits_processors": len(getattr(runner.sampler, "logits_processors", ())) > _BUILT_IN_PROCESSORS,
            "masked_token_ids": getattr(runner, "masked_token_ids", None) is not None,
        }
        self._engine_masks = [name for name, has in has_own.items() if has]
        # In these models a row also depends on later tokens of the prompt, or on where the prompt ends.
        self.whole_prompt = bool(
            getattr(runner.model_config, "is_mm_prefix_lm", False)
            or getattr(runner.model_config, "rswa_window", None)
            or any(type(module).__name__ == "PrefillPrefixLMAttention" for module in runner.model.modules())
        )

    def describe(self, request: Any) -> NewRequest:
        params, adapter = request.sampling_params, request.lora_request
        standard = self._plain_sampler and getattr(params, "trace_decode_token_ids", None) is None
        return NewRequest(
            req=request.req_id,
            tokens=list(request.prefill_token_ids),  # a copy: an in-process scheduler goes on appending to it
            prompt_len=request.prompt_len,
            cached=request.num_computed_tokens,
            greedy=standard and params.temperature == 0,
            sampling={name: getattr(params, name, None) for name in _SETTINGS} | self._masks(params),
            adapter=adapter and adapter_label(adapter),
            media=[Media(item.mm_position.offset, item.identifier) for item in request.mm_features or ()],
            adapter_id=adapter and adapter.lora_int_id,
            standard_sampler=standard,
        )

    def _masks(self, params: Any) -> dict[str, Any]:
        """Their names, and the values of those that the writer can apply by itself."""
        names = [name for name in _MASKS if getattr(params, name, None)] + self._engine_masks
        if getattr(params, "thinking_token_budget", None) is not None:
            names.append("thinking_token_budget")
        values = {
            "logit_bias": [[int(token), float(bias)] for token, bias in (params.logit_bias or {}).items()],
            "allowed_token_ids": list(params.allowed_token_ids or ()),
            "bad_words": [list(word) for word in params.bad_words_token_ids or ()],
            "stop_token_ids": sorted(params.all_stop_token_ids) if params.min_tokens else [],
        }
        return {"masks": names} | {name: value for name, value in values.items() if value}


def adapter_label(lora_request: Any) -> str:
    return f"{lora_request.lora_name}:{lora_request.lora_path}"
