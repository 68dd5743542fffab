"""Settings that differ between two configs. The same bits then make different models."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, listed, shortened
from tapreport.analyze.weights.config import ModelConfig
from tapreport.analyze.weights.files import as_text
from tapreport.analyze.weights.findings import note

# These say how it was saved or trained, and not what it computes.
_BOOKKEEPING = re.compile(
    r"(^|\.)(_\w+|\w+_version|(torch_)?dtype|use_cache|initializer_range|\w*(dropout|pdrop)\w*|auto_map"
    r"|quantization_config|gradient_checkpointing)(\.|$)"
)
# transformers 5 moved the rotary settings.
_ROTARY = re.compile(r"(^|(?<=\.))rope_(parameters|scaling)\.(?P<key>\w+)$")


def differing_settings(a: ModelConfig, b: ModelConfig) -> list[Finding]:
    """A setting that one side omits is left out, as its default is not known."""
    if not (a.values and b.values):
        return []
    ours, theirs = _flat(a), _flat(b)
    differing = {key: [value, theirs[key]] for key, value in ours.items() if key in theirs and theirs[key] != value}
    if not differing:
        return []
    pairs = (f"{as_text(key)} is {_shown(x)} in A and {_shown(y)} in B" for key, (x, y) in differing.items())
    title = f"{count(len(differing), 'setting')} of the configs differ{'s' * (len(differing) == 1)}"
    evidence = {"settings": list(map(as_text, differing))}
    return [note("config_differs", title, f"{listed(pairs)}.", file=b.file, evidence=evidence)]


def _flat(config: ModelConfig) -> dict[str, Any]:
    found = dict(_leaves({"rope_type": "default"} | config.values | config.text, ""))
    return {
        key: value for key, value in found.items() if not (_BOOKKEEPING.search(key) or key.startswith("text_config."))
    }


def _leaves(settings: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield (
                _ROTARY.sub(lambda match: "rope_type" if match["key"] == "type" else match["key"], prefix + key),
                value,
            )


def _shown(value: Any) -> str:
    return shortened(json.dumps(value), 40)
