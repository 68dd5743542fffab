"""What the tap keeps of a request that vLLM's scheduler admits."""

from typing import Any

from ..tap.frame import Arrival
from ..tap.record import Admission, Media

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


def arrival(request: Any, sampler_is_plain: bool) -> Arrival:
    """`sampler_is_plain` says that this engine's sampler owes a request at temperature 0 its argmax."""
    params, adapter = request.sampling_params, request.lora_request
    forced = getattr(params, "trace_decode_token_ids", None) is not None
    admission = Admission(
        req=request.req_id,
        tokens=list(request.prefill_token_ids),  # a copy: an in-process scheduler goes on appending to it
        prompt_len=request.prompt_len,
        cached=request.num_computed_tokens,
        greedy=sampler_is_plain and not forced and params.temperature == 0,
        sampling={
            **{name: getattr(params, name, None) for name in _SETTINGS},
            "masks": [name for name in _MASKS if getattr(params, name, None)],
        },
        adapter=adapter and f"{adapter.lora_int_id}:{adapter.lora_name}:{adapter.lora_path}",
        media=[Media(item.mm_position.offset, item.identifier) for item in request.mm_features or ()],
    )
    return Arrival(admission, request.prompt_embeds)
