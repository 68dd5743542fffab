"""A sparse-attention plan against the entries that each row really has. A longer plan is only an upper bound."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..events import Event, Tally
from ..record import Step


def short_plans(step: Step, got: dict[str, NDArray[Any]], tally: Tally) -> Iterator[Event]:
    """Reads the notes `planned:<checkpoint>` and `valid:<checkpoint>`, which count for the step's first tokens."""
    most = 0
    for name in (name.removeprefix("planned:") for name in got if name.startswith("planned:")):
        planned, valid = got[f"planned:{name}"], got[f"valid:{name}"]
        rows = min(len(planned), len(valid), len(step.tokens))
        most = max(most, rows)
        for token in np.flatnonzero(planned[:rows] < valid[:rows]).tolist():
            detail = {"planned": int(planned[token]), "valid": int(valid[token])}
            yield Event(
                "plan_mismatch", step.req_of(token), int(step.positions[token]), step.step, [name], detail=detail
            )
    tally.plans += most
