"""A PEFT adapter. PEFT only warns about a tensor that it does not find, and leaves that part untrained."""

import re

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.weight_findings import weights_finding
from tapreport.analyze.weights.config import ModelConfig
from tapreport.analyze.weights.findings import fault
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.names import INSERTED

from .prefixes import inserted_names

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
# A wrapper, a second PEFT model, or the adapter's own name.
_LEFTOVER = re.compile(
    r"^module\.|(?<=^base_model\.model\.)(module\.|base_model\.model\.)|(?<=\.lora_[AB]\.)\w+\.(?=weight$)"
)


def check_adapter(weights: Weights, config: ModelConfig) -> list[Finding]:
    if not weights.tensors:
        file = weights.files[0].name
        return [
            fault("empty_adapter", f"{file} is empty", f"{file} holds no tensor, so it changes nothing.", file=file)
        ]
    findings = inserted_names(weights.tensors, INSERTED) + inserted_names(weights.tensors, _LEFTOVER)
    lost, misfits, rank = [], [], config.size("r")
    for match in filter(None, map(_FACTOR.fullmatch, weights.tensors)):
        partner = f"{match['module']}.lora_{'B' if match['side'] == 'A' else 'A'}.weight"
        shape = weights.tensors[match[0]].shape
        if partner not in weights.tensors:
            lost.append(partner)
        elif len(shape) == 2 and all(shape) and shape[match["side"] == "B"] != rank:
            misfits.append(match[0])
    if lost:
        message = "The adapter lacks {}, and has the other factor."
        findings.append(weights_finding(lost, "missing_tensor", "fault", f"{lost[0]} is missing", message))
    # These give some modules a rank of their own.
    varies = any(config.values.get(key) for key in ("rank_pattern", "target_parameters", "use_bdlora"))
    if misfits and rank and not varies and config.values.get("peft_type") == "LORA":
        shape = weights.tensors[misfits[0]].shape
        message = f"r is {rank} in {config.file}, which does not fit {{}}. The first is {list(shape)}."
        findings.append(weights_finding(misfits, "wrong_shape", "fault", "the adapter's rank is not r", message))
    return findings
