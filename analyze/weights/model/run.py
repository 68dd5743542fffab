"""Runs the checks that apply to a set of weights, and says which could not."""

import re

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.weights.config import ModelConfig
from tapreport.analyze.weights.findings import fault
from tapreport.analyze.weights.formats.shards import RANK_SHARD
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.names import MEGATRON, is_other_modality
from tapreport.analyze.weights.quantized.parts import quantized_weights
from tapreport.analyze.weights.quantized.scheme import read_scheme

from .adapter import check_adapter
from .experts import check_experts, has_experts
from .head import check_ends, embedding_of
from .layers import check_layers
from .outline import Outline, outline_of
from .prefixes import check_names, leftover_prefix
from .quantization import check_quantization
from .shapes import check_shapes
from .tokenizer import check_tokenizer

_EXPORT = re.compile(r"(pytorch_model|consolidated).*\.bin|.*\.safetensors")
_MARKS = ("model_type", "architectures", "num_hidden_layers", "n_kv_heads")
_DRAFT = re.compile("eagle|medusa|draft|speculat|dflash|mtp", re.IGNORECASE)


def check_model(weights: Weights) -> tuple[list[Finding], list[Coverage]]:
    if weights.is_whole and weights.files and weights.files[0].name.startswith("adapter_model"):
        findings = [] if weights.damaged else check_adapter(weights, weights.settings("adapter_config.json"))
        tensors = len(weights.tensors)
        return findings, [
            Coverage.of("adapter", tensors, f"the names and ranks of {count(tensors, 'tensor')}", "no tensor")
        ]
    quantized, scheme = quantized_weights(weights.tensors), read_scheme(weights) if weights.is_whole else None
    findings, checks = check_quantization(weights, quantized, scheme)
    is_export = not weights.is_sliced and all(_EXPORT.fullmatch(file.name) for file in weights.files)
    is_export = is_export and not any(RANK_SHARD.fullmatch(file.name) for file in weights.files)
    if reason := _why_not(weights):
        if weights.is_whole and not weights.damaged:
            findings += _lost_writer(outline_of(weights, quantized, scheme, "", is_export))
        return findings, [*checks, Coverage("model", False, reason=reason)]
    findings += _mistyped(weights.config)
    prefix = "rank0." if weights.is_sliced else leftover_prefix(weights)
    outline = outline_of(weights, quantized, scheme, prefix, is_export)
    if is_export:
        findings = check_names(weights, prefix) + findings
    misfits, outline_checks = _check_outline(
        outline, is_packed=weights.is_sliced or bool(scheme and not scheme.packings)
    )
    return findings + (_lost_writer(outline) if misfits else []) + misfits, outline_checks + checks


def _why_not(weights: Weights) -> str | None:
    config = weights.config
    if not weights.is_whole:
        return "only a whole model is held to its config: give its folder"
    if not weights.tensors or config.values.keys().isdisjoint(_MARKS):
        return "no config of transformers or Mistral describes it"
    if any(map(MEGATRON.match, weights.tensors)):
        return "Megatron's layout is not held to a config: `weights diff` compares it with its export"
    if _DRAFT.search(config.architecture) or ("fc.weight" in weights.tensors and config.size("vocab_size")):
        return "a draft model takes some of its weights from its target"
    return None


def _mistyped(config: ModelConfig) -> list[Finding]:
    keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
    if not (wrong := [key for key in keys if isinstance(config.text.get(key), str | float)]):
        return []
    message = f"{config.file} must give {listed(wrong)} without quotes or a decimal point."
    return [fault("bad_config", f"{config.file} is unusable", message, file=config.file)]


def _check_outline(outline: Outline, is_packed: bool) -> tuple[list[Finding], list[Coverage]]:
    config, stacks, main = outline.config, outline.stacks, outline.main
    findings, head = check_ends(outline)
    unknown = f"no list of layers is known to be the one that {config.file} counts"
    if outline.weights.damaged:
        checks = [Coverage("layers", False, reason="a file is damaged")]
    else:
        findings += [*check_layers(outline, is_packed), *_lost_stacks(outline)]
        counted = listed(f"{stack.count:,} in {stack.name}" for stack in stacks)
        checks = [Coverage.of("layers", sum(stack.count for stack in stacks), counted, unknown)]
        if stacks and (others := [stack.name for stack in outline.all_stacks if not stack.count]):
            checks.append(Coverage("other layers", False, reason=f"no setting is known to count {listed(others, 4)}"))
        if main and has_experts(main) and not is_packed:
            findings += check_experts(main)
            experts = config.size("num_experts") or 0
            checks.append(
                Coverage.of("experts", experts, f"{experts:,} to a layer", "no setting is known to count them")
            )
    results = [check_shapes(stack, config) for stack in stacks if stack.is_usual]
    misfits, shaped = [finding for found, _ in results for finding in found], sum(tensors for _, tensors in results)
    detail = f"{shaped:,} of {count(len(outline.shapes), 'weight')} against {config.file}"
    unusable, tokenizer = check_tokenizer(outline)
    checks += [
        Coverage.of("shapes", shaped, detail, f"no size in {config.file} is known to describe them"),
        head,
        tokenizer,
    ]
    return findings + misfits + unusable, checks


def _lost_stacks(outline: Outline) -> list[Finding]:
    """All the layers of the language model, or a whole vision tower."""
    config, lost = outline.config, []
    if config.size("num_hidden_layers") and not any(re.search(r"\.\d|layer|block", name) for name in outline.shapes):
        lost += ["layers"] if embedding_of(outline) else []
    is_multimodal = config.architecture.endswith("ForConditionalGeneration") and config.values.get("vision_config")
    if is_multimodal and outline.main and not config.values.get("language_model_only"):
        rest = [name for name in outline.shapes if not name.startswith(outline.main.name)]
        lost += [] if any(is_other_modality(name) or re.search(r"\.\d", name) for name in rest) else ["vision tower"]
    return [
        fault("missing_layer", f"no {what}", f"The weights lack the {what} of {config.file}.", file=config.file)
        for what in lost
    ]


def _lost_writer(outline: Outline) -> list[Finding]:
    """torch's sharded safetensors do not say how many ranks wrote them. Without the last, rows are lost."""
    writers = [match for file in outline.weights.files if (match := RANK_SHARD.fullmatch(file.name))]
    embedding = embedding_of(outline) or ""
    table, norm = outline.outside.get(embedding), outline.outside.get(embedding.replace("embed_tokens", "norm"))
    if not (writers and table and norm and len(norm) == 1 and norm[0] < table[-1]):
        return []
    file = f"shard-{int(writers[-1]['rank']) + 1:05}-{writers[-1]['file']}"
    message = f"The final norm has {norm[0]:,} values, and {embedding} is {table[-1]:,} wide: {file} is not there."
    return [fault("missing_shard", f"{file} is missing", message, file=file)]
