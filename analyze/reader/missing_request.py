"""The error for a `--req` that matches nothing."""

import heapq
from collections.abc import Iterable
from difflib import SequenceMatcher
from pathlib import Path

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.phrases import listed, shortened
from tapreport.tap.format.step_range import StepRange

_NEAREST = 5
_SHORTLIST = 200  # those that share the most pieces with it, which alone are compared in full
_PIECE = 3
_LONGEST = 200


def no_such_request(wanted: str, path: Path, steps: StepRange, known: Iterable[str]) -> InputError:
    text = wanted[:_LONGEST].lower()
    pieces = {text[at : at + _PIECE] for at in range(max(len(text) - _PIECE + 1, 1))}
    close = heapq.nlargest(_SHORTLIST, known, lambda req: sum(piece in req.lower() for piece in pieces))
    nearest = heapq.nlargest(_NEAREST, close, lambda req: SequenceMatcher(None, text, req[:_LONGEST].lower()).ratio())
    where = f"{path}" if steps == StepRange() else f"steps {steps} of {path}"
    ids = listed(shortened(req, _LONGEST) for req in nearest)
    others = f"The nearest ids: {ids}" if ids else "It holds no request at all"
    return InputError(
        f"no request id in {where} contains {shortened(wanted, _LONGEST)!r}. {others}",
        "no request id contains the text of --req",
    )
