"""Names that a training wrapper left in an export, under which no loader finds a weight."""

import re
from collections.abc import Collection

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.weight_findings import weights_finding
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.names import INSERTED

from .outline import LORA

_WRAPPER = re.compile(r"(module\.|base_model\.model\.|_forward_module\.)+")
_REPEATED = re.compile(r"(?<=language_model\.)language_model\.")


def leftover_prefix(weights: Weights) -> str:
    """What every name starts with, and should not."""
    names = [INSERTED.sub("", name) for name in weights.tensors]
    if names and (wrapper := _WRAPPER.match(names[0])) and all(name.startswith(wrapper[0]) for name in names):
        return wrapper[0]
    config, tops = weights.config, {name.partition(".")[0] for name in names}
    if len(tops) != 1 or not config.architecture.endswith("ForCausalLM"):
        return ""
    if config.has_own_code or any(key.endswith("_config") and key != "quantization_config" for key in config.values):
        return ""
    top = f"{tops.pop()}."
    return top if any(name.startswith((f"{top}model.layers.", f"{top}lm_head.")) for name in names) else ""


def check_names(weights: Weights, prefix: str) -> list[Finding]:
    names = list(weights.tensors)
    findings = inserted_names(names, INSERTED) + inserted_names(names, _REPEATED)
    if prefix:
        findings.append(prefix_finding(names, prefix))
    # A few models keep an adapter for each modality, and say so.
    has_own = any(key.endswith("_lora") for key in weights.config.values)
    if not has_own and (
        injected := [name for name in names if ".base_layer." in name] or list(filter(LORA.search, names))
    ):
        message = "It holds {}, which a loader does not find a place for. Call merge_and_unload() before saving."
        findings.append(weights_finding(injected, "unmerged_adapter", "fault", "LoRA was not merged", message))
    return findings


def inserted_names(names: Collection[str], pattern: re.Pattern[str]) -> list[Finding]:
    found: dict[str, list[str]] = {}
    for name in names:
        if match := pattern.search(name):
            found.setdefault(match[0], []).append(name)
    return [prefix_finding(its, part) for part, its in found.items()]


def prefix_finding(names: list[str], part: str) -> Finding:
    message = f"{part} is left in {count(len(names), 'name')}, so a loader does not find these weights: {{}}."
    return weights_finding(names, "leftover_prefix", "fault", f"{part} is left in the names", message)
