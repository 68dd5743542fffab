"""Whether the tokenizer's files can be read, and the embedding has a row for each token."""

import re

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, listed, shortened
from tapreport.analyze.weights.files import as_text
from tapreport.analyze.weights.findings import fault, note
from tapreport.analyze.weights.tokens import read_tokens

from .head import embedding_of
from .outline import Outline

# A multimodal model replaces these before it looks anything up, and only pretraining uses a mask.
_PLACEHOLDER = re.compile(r"<.*(image|img|video|audio|vision).*>|<mask>|\[mask\]", re.IGNORECASE)


def check_tokenizer(outline: Outline) -> tuple[list[Finding], Coverage]:
    tokens = read_tokens(outline.weights)
    findings = [
        fault("bad_tokenizer", f"{file} is unusable", f"{why}.", file=file) for file, why in tokens.broken.items()
    ]
    name = embedding_of(outline)
    shape = outline.outside[name] if name else None
    if not tokens.by_id:
        return findings, Coverage("tokenizer", False, reason="no file lists the tokens")
    if not shape:
        return findings, Coverage("tokenizer", False, reason="no embedding is known by its name")
    if beyond := sorted(token for token in tokens.by_id if token >= shape[0]):
        used = [token for token in beyond if not _PLACEHOLDER.fullmatch(tokens.by_id[token][:100])]
        named = listed((f"{as_text(shortened(tokens.by_id[token], 40))} ({token})" for token in used or beyond), 6)
        title = f"{count(len(used or beyond), 'token')} past the embedding"
        message = f"{name} has {shape[0]:,} rows, and none for the tokenizer's {named}."
        findings.append((fault if used else note)("tokenizer_too_large", title, message, tensor=name))
    return findings, Coverage(
        "tokenizer", True, len(tokens.by_id), detail=f"{count(len(tokens.by_id), 'token')} against {name}"
    )
