"""Pairs rows across runs that know one LoRA adapter by different identities, as a trainer and a server do."""

from functools import partial
from pathlib import Path

import numpy as np

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.tap.format.prefix_keys import with_adapter
from tapreport.tap.format.records import NewRequest
from tapreport.tap.format.types import Hashes

from .comparison import RunComparison
from .recording import Recording
from .wording import located


def match_adapters(good: Recording, bad: Recording) -> None:
    """Edits the rows' keys, which say what weights an adapter had. Here those may be the very thing that differs.

    An adapter that only one run has is taken for the other's of the same name, or for whatever a trainer had.
    """
    has_trainer = any(side.header.engine_name == "transformers" for side in (good, bad))

    def rekey(known: set[str | None], keys: Hashes, request: NewRequest) -> Hashes:
        if (request.adapter_hash or request.adapter) in known:
            return keys
        return with_adapter(keys, request, None if has_trainer else str(request.adapter).partition(":")[0])

    for side, other in ((good, bad), (bad, good)):
        if side.adapters - other.adapters - {None}:
            side.rekey = partial(rekey, other.adapters)


def adapter_notes(comparison: RunComparison) -> list[Finding]:
    """An adapter that has not been trained much changes the rows by less than rounding does."""
    pairs = comparison.pairs
    sides = [(pairs.good, pairs.good.rows[pairs.good_rows]), (pairs.bad, pairs.rows)]
    for (trainer, _), (engine, rows) in (sides, sides[::-1]):
        names = trainer.header.engine.get("adapters")
        if not isinstance(names, list) or engine.header.engine_name == "transformers":
            continue
        bare = np.array([not getattr(engine.requests.get(req), "adapter", True) for req in engine.reqs], bool)[
            rows["req"]
        ]
        if bare.any():
            requests = count(len(np.unique(rows["req"][bare])), "request")
            message = (
                f"{trainer.label.capitalize()} has the adapter {listed(names)}, and {engine.label} served {requests} "
                "without one. "
            )
            # Only other weights can have it merged in.
            unmerged = (
                Path(trainer.header.model).name == Path(engine.header.model).name and not rows["weights"][bare].all()
            )
            message += (
                "It had the base model's weights."
                if unmerged
                else "That is right only if it was merged into the weights."
            )
            where = located(comparison, int(bare.argmax()))
            return [
                Finding(
                    "wrong_adapter", "note", "only one side has an adapter", message, missing_evidence=unmerged, **where
                )
            ]
    return []
