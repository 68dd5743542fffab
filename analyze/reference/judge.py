"""`tapreport reference`: a run against transformers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tapreport.analyze.diff.align import Alignment, partners_in
from tapreport.analyze.diff.comparison import RunComparison
from tapreport.analyze.diff.judge import Diff, doubted
from tapreport.analyze.diff.measure import estimate_distances
from tapreport.analyze.diff.recording import Recording, Source
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.timelines import Decode
from tapreport.tap.format.records import Header
from tapreport.tap.format.types import Matrix

from .sequences import Sequence

# Records the sequences on the reference model in a dtype, and returns the tap's folder.
Replay = Callable[[list[Sequence], str], Path]

_UNPAIRED = "rejected drafts, rows with an adapter or media, or rows whose earlier tokens were lost"
_UPDATED = "The engine had updated its weights by then: name the new ones with --model."


@dataclass(frozen=True)
class Prompt:
    """What the engine was given and what it said, with special tokens visible."""

    req: str
    tokens: list[int]
    text: str | None
    output: list[int]
    output_text: str | None


def dtypes_for(header: Header) -> list[str]:
    return ["float32", header.dtype] if header.dtype in ("float16", "bfloat16") else ["float32"]


def judge(engine: Recording, sequences: list[Sequence], replay: Replay, decode: Decode | None, named: bool) -> Diff:
    """`named` says that the user chose the model, and so vouches for its weights."""
    dtypes = dtypes_for(engine.header)
    exact = Recording(Source(replay(sequences, dtypes[0])), "the reference")
    pairs, gap = Alignment.of(exact, engine), None
    if len(dtypes) > 1:
        undumped = [replace(each, dumped=each.dumped[:0]) for each in sequences]
        gap = reference_gap(pairs, Recording(Source(replay(undumped, dtypes[1])), "the reference"))
    result = Diff.of(RunComparison.of(pairs, gap), "reference_mismatch", decode, _UNPAIRED)
    # The reference is made for this comparison, so its settings are no difference to look into.
    result = replace(result, settings=[each for each in result.settings if each.name in ("model", "quantization")])
    return result if named else result.with_findings([_unless_updated(each) for each in result.findings])


def prompts_of(result: Diff) -> list[Prompt]:
    """Of the requests that were compared."""
    engine, decode = result.bad, result.decode
    compared = engine.rows["req"][partners_in(result.good, engine.rows) >= 0]
    prompts = []
    for number in np.unique(compared):
        timeline = engine.store.requests.timeline(engine.reqs[number])
        tokens, output = timeline.prompt or [], [token.token for token in timeline.tokens]
        prompts.append(
            Prompt(timeline.req, tokens, decode(tokens) if decode else None, output, decode(output) if decode else None)
        )
    return prompts


def reference_gap(pairs: Alignment, served: Recording) -> Matrix:
    """For each pair, how far the reference in the serving dtype is from itself in float32."""
    partners = partners_in(served, pairs.rows)
    own = Alignment(pairs.good, served, pairs.good_rows[partners >= 0], partners[partners >= 0])
    indices = {checkpoint.name: at for at, checkpoint in enumerate(own.checkpoints)}
    gap = np.full((len(partners), len(pairs.checkpoints)), np.nan, np.float32)
    gap[partners >= 0] = estimate_distances(own).distance[:, [indices[each.name] for each in pairs.checkpoints]]
    return gap


def _unless_updated(finding: Finding) -> Finding:
    return doubted(finding, _UPDATED) if finding.evidence.get("weight_updates") else finding
