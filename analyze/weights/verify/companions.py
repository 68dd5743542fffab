"""The other weight files in a folder that a loader, or a resumed run, will read."""

import re
from dataclasses import dataclass, field, replace

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.weight_findings import weights_finding
from tapreport.analyze.weights.diff.difference import identical
from tapreport.analyze.weights.findings import note
from tapreport.analyze.weights.formats.discover import open_weights
from tapreport.analyze.weights.formats.shards import read_shards, with_siblings
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.model.run import check_model
from tapreport.analyze.weights.work import Workers

from .contents import check_contents

_SINGLE = "model.safetensors"
# A loader reads a variant only when it is asked to.
_VARIANT = re.compile(r"model[.-](.*\.)?(fp32|fp16|bf16|ema|non_ema)[.-].*")


@dataclass
class Companions:
    findings: list[Finding] = field(default_factory=list)
    read: list[str] = field(default_factory=list)


def check_companions(workers: Workers, weights: Weights, scan_finite: bool) -> Companions:
    found = Companions()

    def opened(names: list[str]) -> Weights | None:
        other = workers.ranks.agree(lambda: _open(weights, names), lambda its: isinstance(its, str) or len(its.tensors))
        if isinstance(other, str):
            found.findings.append(note("other_files", f"{names[0]} was not read", f"{other}.", file=names[0]))
            return None
        found.read += names
        found.findings += [finding for finding in other.findings if finding.severity == "fault"]
        return other

    def check(other: Weights, name: str) -> None:
        findings = check_contents(workers, other, scan_finite).findings + check_model(other)[0]
        findings += check_companions(workers, other, scan_finite).findings
        faults = [finding for finding in findings if finding.severity == "fault"]
        found.findings += [replace(finding, message=f"In {name}: {finding.message}") for finding in faults]

    # vLLM prefers Mistral's files to any others.
    mistral = [name for name in weights.other_files if re.fullmatch(r"consolidated.*\.safetensors", name)]
    for names in [[name] for name in weights.companions] + [with_siblings(mistral)] * bool(mistral):
        if other := opened(names):
            check(other, names[0])
    for name in _rivals(weights):
        if name not in mistral and (other := opened([name])):
            found.findings += _overlap(workers, weights, other, name)
    return found


def _open(weights: Weights, names: list[str]) -> Weights | str:
    """Or why they cannot be read."""
    other = Weights(weights.shown, weights.folder)
    try:
        if (weights.folder / names[0]).names() is not None:
            return open_weights((weights.folder / names[0]).shown)
        other.is_whole = names[0].startswith("consolidated") and weights.beside("params.json") is not None
        read_shards(other, names)
    except InputError as error:
        return str(error)
    return other


def _rivals(weights: Weights) -> list[str]:
    """transformers takes model.safetensors before an index. Without an index, vLLM takes every safetensors file."""
    if weights.index:
        return [_SINGLE] * (_SINGLE in weights.other_files and weights.index.startswith(_SINGLE))
    if not any(file.name.startswith("model") and file.name.endswith(".safetensors") for file in weights.files):
        return []
    return [name for name in weights.other_files if name.endswith(".safetensors") and not _VARIANT.fullmatch(name)]


def _overlap(workers: Workers, weights: Weights, other: Weights, file: str) -> list[Finding]:
    ours, theirs = weights.tensors, other.tensors
    shared = [name for name in theirs if name in ours and not (ours[name].unreadable or theirs[name].unreadable)]
    results = workers.each("verify", shared, lambda name: ours[name].nbytes, lambda n: identical(ours[n], theirs[n]))
    differing = [name for name, same in results if same is not True]
    if weights.index:
        differing += [] if weights.damaged or other.damaged else sorted(ours.keys() ^ theirs.keys())
        why = f"transformers loads {file}, and vLLM the shards that the index lists."
    else:
        why = "There is no index, so vLLM reads every safetensors file, and the last one wins."
    if differing:
        message = f"{file} differs from the model's other files in {{}}. {why}"
        return [weights_finding(differing, "stray_file", "fault", f"{file} would be loaded too", message, file=file)]
    if other.damaged:
        return []
    held = "a copy of the model's tensors" if shared else "other tensors than the model's"
    return [note("stray_file", f"{file} lies beside the model", f"{file} holds {held}. {why}", file=file)]
