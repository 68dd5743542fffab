"""What lies around the layers: the embedding, the final norm and the head."""

import re
from collections.abc import Iterator

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.weights.config import ModelConfig, is_size
from tapreport.analyze.weights.diff.difference import identical
from tapreport.analyze.weights.findings import fault, note
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.names import is_embedding, is_head, is_other_modality
from tapreport.analyze.weights.work import Workers

from .outline import Outline

_GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_ANY_HEAD = re.compile(r"head|output|_out\b|logits|predictions|projection|unembed", re.IGNORECASE)
_PRE_NORMS = {"input_layernorm.weight", "ln_1.weight", "post_feedforward_layernorm.weight", "attention_norm.weight"}
# The usual name of the embedding, by that of the layers.
_EMBEDDINGS = {"h": "wte.weight", "layer": "embeddings.word_embeddings.weight"}
_NOT_OF_TOKENS = re.compile(r"position|token_type|norm|embed_out|per_layer", re.IGNORECASE)


def embedding_of(outline: Outline) -> str | None:
    """The embedding of the tokens that `vocab_size` counts, if one stands out."""
    names = [name for name in outline.outside if is_embedding(name) and not is_other_modality(name)]
    if len(names) > 1 and outline.main:
        names = [name for name in names if name.startswith(outline.main.name.rpartition(".")[0])]
    if len(names) > 1 and len({outline.outside[name] for name in names}) > 1:
        return None
    return next(iter(names), None)


def check_ends(outline: Outline) -> tuple[list[Finding], Coverage]:
    config, embedding = outline.config, embedding_of(outline)
    heads = [name for name in outline.outside if is_head(name) and name.endswith(".weight")]
    tied = config.ties_head
    findings = list(_misfits(outline, embedding, heads))
    if not outline.weights.damaged:
        findings += _lost(outline, embedding, heads, tied)
    found = [name for name in (embedding, *heads[:1]) if name]
    if embedding and not heads and tied is None and config.architecture.endswith(_GENERATES):
        reason = f"there is no head, and {config.file} does not say whether it is tied, so it is taken to be"
        return findings, Coverage("head", False, reason=reason)
    return findings, Coverage.of("head", len(found), " and ".join(found), "no embedding or head is known by its name")


def _lost(outline: Outline, embedding: str | None, heads: list[str], tied: bool | None) -> Iterator[Finding]:
    config, stack = outline.config, outline.main
    base = stack.name.removesuffix(stack.name.rpartition(".")[2]) if stack else "model."
    vocabulary, generates = config.size("vocab_size"), config.architecture.endswith(_GENERATES)
    weights = {name: shape for name, shape in outline.outside.items() if not re.search("mtp|bias$", name)}
    text = [name for name in weights if not is_other_modality(name)]
    # Another matrix with a row for each token may be the embedding or the head, by a name that is not known here.
    others = [weights[name] or () for name in text if name not in (embedding, *heads)]
    has_stand_in = any(len(shape) > 1 and vocabulary in shape for shape in others)
    is_pre_norm = stack is not None and all(_PRE_NORMS & layer.keys() for layer in stack.layers.values())
    tables = [name for name in text if re.search("emb|wte", name)]
    reads_tokens = vocabulary and (generates or is_pre_norm or any("embeddings." in name for name in tables))
    if stack and reads_tokens and not (embedding or has_stand_in) and all(map(_NOT_OF_TOKENS.search, tables)):
        name = base.removesuffix("encoder.") + _EMBEDDINGS.get(stack.name.rpartition(".")[2], "embed_tokens.weight")
        if heads and tied is not False:
            message = f"There is no {name}. transformers uses the tied {heads[0]} for it, and other loaders may not."
            yield note("missing_tensor", f"{name} is stored only as the head", message, tensor=name)
        else:
            yield _missing(name, "a loader fills it with random numbers", config)
    norms = [name for name in text if re.search("norm|ln", name, re.IGNORECASE) and "embeddings_" not in name]
    if stack and vocabulary and is_pre_norm and not norms and "tokens_embed" not in str(tables):
        biases = [name for name in outline.outside if re.search(r"(norm|ln_f)\.bias$", name) and name.startswith(base)]
        usual = base + ("ln_f.weight" if stack.name.endswith("h") else "norm.weight")
        yield _missing(
            biases[0].removesuffix("bias") + "weight" if biases else usual, "the last layer needs it", config
        )
    # A trainer keeps its critic under the config of the language model.
    is_critic = not outline.is_export and "score.weight" in weights
    is_embedder = outline.weights.beside("modules.json")  # sentence-transformers keeps the config of the source
    has_other = any(_ANY_HEAD.search(name) and "vis" not in name for name in weights)
    has_head = heads or has_stand_in or has_other or is_critic or is_embedder
    if generates and tied is False and not has_head and (stack or embedding):
        name = "embed_out.weight" if base == "gpt_neox." else "lm_head.weight"
        yield _missing(name, f"{config.file} does not tie it to the embedding with tie_word_embeddings", config)


def _missing(name: str, why: str, config: ModelConfig) -> Finding:
    return fault(
        "missing_tensor", f"{name} is missing", f"There is no {name}, and {why}.", tensor=name, file=config.file
    )


def _misfits(outline: Outline, embedding: str | None, heads: list[str]) -> Iterator[Finding]:
    config = outline.config
    if outline.all_stacks and not outline.stacks:  # the config's sizes may be those of another part
        return
    vocabulary, hidden = config.size("vocab_size"), config.size("hidden_size")
    shapes = {name: shape for name in filter(None, [embedding, *heads[:1]]) if (shape := outline.outside[name])}
    stated = {value for value in config.text.values() if is_size(value)}
    pads = not outline.is_export or any(re.search("vocab", key) and key != "vocab_size" for key in config.text)
    # Some models add rows for tokens that they read and never write.
    has_spare = pads or not (heads or config.ties_head) or any(shape[0] == vocabulary for shape in shapes.values())
    for name, shape in shapes.items():
        is_stated = shape[0] == vocabulary or (pads and shape[0] in stated)
        if vocabulary and not is_stated and (shape[0] < vocabulary or not has_spare):
            problem = f"vocab_size is {vocabulary:,}"
        elif hidden and outline.main and len(shape) == 2 and shape[1] not in stated:
            problem = f"{config.spelling('hidden_size')} is {hidden:,}"
        else:
            continue
        message = f"{problem} in {config.file}, and {name} has shape {list(shape)}."
        yield fault("wrong_shape", f"{name} does not fit {config.file}", message, tensor=name, file=config.file)
    if outline.main and hidden:
        name = outline.main.name.removesuffix("layers") + "norm.weight"
        if (norm := outline.outside.get(name)) and norm[0] not in stated:
            message = (
                f"{config.spelling('hidden_size')} is {hidden:,} in {config.file}, and {name} has shape {list(norm)}."
            )
            yield fault("wrong_shape", f"{name} does not fit {config.file}", message, tensor=name, file=config.file)


def stored_head_differs(workers: Workers, weights: Weights) -> list[Finding]:
    """For a config that ties a head which is stored too."""
    matrices = [t for t in weights.tensors.values() if len(t.words) == 2 and not t.unreadable]
    heads, embeddings = ([t for t in matrices if test(t.name)] for test in (is_head, is_embedding))
    if not (weights.is_whole and weights.config.ties_head and len(heads) == len(embeddings) == 1):
        return []
    [(head, same)] = workers.each("verify", heads, lambda t: t.nbytes, lambda t: identical(t, embeddings[0]))
    if same is not False or head.dtype != embeddings[0].dtype:
        return []
    message = (
        f"{weights.config.file} sets tie_word_embeddings, but {head.name} differs from {embeddings[0].name}. "
        "Recent loaders use the stored head, and older ones drop it."
    )
    return [note("untied_head", f"{head.name} is not the embedding", message, tensor=head.name, file=head.file_at())]
