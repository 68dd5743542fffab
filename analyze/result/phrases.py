"""Small pieces of English for messages."""

import math
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

# Request ids and tokens come from a server's clients, and must not steer the terminal.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[object], most: int = 8) -> str:
    words = [str(item) for item in items]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ranks_named(ranks: list[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {listed(ranks)}"


def steps_named(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}-{last}"


def utc(time: float) -> str:
    """A Unix time, as `--since` takes it."""
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC" if 0 <= time < 1e11 else f"time {time:g}"


def agree_through(last_good: str | None) -> str:
    """What comes between two things' names and "differ"."""
    return f"agree through {last_good}, then " if last_good else ""


def percent(fraction: float) -> str:
    """A distance between fingerprints, which cannot resolve less than 0.03%."""
    if math.isinf(fraction):
        return "non-finite values"
    if fraction < 3e-4:
        return "under 0.03%"
    return f"{fraction:.0%}" if fraction >= 0.095 else f"{fraction * 100:.2g}%"


def shortened(text: str, most: int) -> str:
    """At most `most` characters, cut in the middle: ids and names differ at both ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items two sequences start with alike."""
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def why_unproved(moe: bool, quantized: bool) -> str:
    """Of a difference that is beyond rounding, and no certain fault."""
    causes = ["a flipped MoE route"] * moe + ["requantizing"] * quantized
    return (
        f"That is beyond the rounding of healthy runs. Only {' or '.join(causes) or 'rare rounding'} could explain it."
    )


def wide_lead(moved: float, bound: float) -> str:
    return f"The two best logits move by {moved:.2g} against each other, and in a near tie by at most {bound:.2g}."


def drifts(apart: float, bound: float) -> str:
    return f"No layer stands out, but the rows end {percent(apart)} apart, and healthy ones under {percent(bound)}."


def faint_faults(dtype: str, is_deep: bool, flips_routes: bool) -> list[str]:
    """The faults that this much rounding can hide."""
    coarse = "in bfloat16, a block that is wrong in a few rows, or by under a quarter, may need VLLM_TAP=deep to show"
    routed = "after an MoE router, a faint fault in a few rows passes for a flipped route: float32 tells them apart"
    return [coarse] * (dtype == "bfloat16" and not is_deep) + [routed] * flips_routes
