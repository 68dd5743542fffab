"""Each kind of finding in a report: when in a step it happens, its section, and what to try next.

docs/reports.md explains each kind.
"""

from dataclasses import dataclass, field
from enum import IntEnum


class Stage(IntEnum):
    """The parts of a step, in the order in which one can cause a fault in the next."""

    WEIGHTS = 0
    SCHEDULER = 1
    INPUTS = 2
    FORWARD = 3
    SAMPLING = 4


@dataclass(frozen=True)
class Kind:
    stage: Stage
    section: str
    advice: str | None = None
    engine_advice: dict[str, str] = field(default_factory=dict)  # by engine, where it names that engine's flags


def _vllm(stage: Stage, section: str, advice: str) -> Kind:
    return Kind(stage, section, engine_advice={"vllm": advice})


_RACE = "serve with --no-async-scheduling: if the fault disappears, suspect a race between host and device"
_VERSIONS = "compare the versions in the ranks' headers"

# Within one stage and at one checkpoint, a kind comes before those that it would explain.
KINDS = {
    "weights_nonfinite": Kind(Stage.WEIGHTS, "events", "run `tapreport weights scan` on the files that they came from"),
    "weights_differ": Kind(
        Stage.WEIGHTS,
        "events",
        "check that every update reaches every rank, and run `tapreport weights diff` on the hosts' files",
    ),
    "weights_unchanged": Kind(
        Stage.WEIGHTS, "events", "compare the names that were sent with those in the tap's live_weights line"
    ),
    "weights_lost": Kind(Stage.WEIGHTS, "events", "load the weights again after waking up"),
    "position_break": Kind(Stage.SCHEDULER, "events", "send the prompt in one chunk, and turn off speculation"),
    "host_dev_mismatch": Kind(Stage.SCHEDULER, "events", "read the request's last few steps with --req and --steps"),
    "slot_shared": _vllm(
        Stage.SCHEDULER, "events", "look at what was freed just before, and serve with --no-async-scheduling"
    ),
    "bad_slot": _vllm(
        Stage.SCHEDULER,
        "events",
        "check whether the position starts a block, and try another attention backend or --block-size",
    ),
    "stale_block_table": _vllm(Stage.SCHEDULER, "events", _RACE),
    "wrong_prefix": _vllm(
        Stage.SCHEDULER,
        "events",
        "serve with --no-enable-prefix-caching: if the tokens are then right, the cache's keys are at fault",
    ),
    "old_weights_prefix": Kind(Stage.SCHEDULER, "events"),
    "kv_changed": Kind(Stage.SCHEDULER, "events", "look at what else ran in that step, and turn off any KV connector"),
    "state_changed": Kind(Stage.SCHEDULER, "events", "turn off speculation, then prefix caching, then CUDA graphs"),
    "unusable_file": Kind(Stage.INPUTS, "ranks"),
    "missing_rank": Kind(Stage.INPUTS, "ranks"),
    "recorder_error": Kind(Stage.INPUTS, "events"),
    "abrupt_end": Kind(Stage.INPUTS, "events"),
    "missing_steps": Kind(Stage.INPUTS, "ranks"),
    "ragged_end": Kind(Stage.INPUTS, "ranks"),
    "skipped_lines": Kind(Stage.INPUTS, "events"),
    "unfinished_line": Kind(Stage.INPUTS, "events"),
    "recorder_warning": Kind(Stage.INPUTS, "events"),
    "rank_rows": Kind(Stage.INPUTS, "ranks", _VERSIONS),
    "rank_fed": _vllm(Stage.INPUTS, "ranks", _RACE),
    "rank_slots": Kind(Stage.INPUTS, "ranks", _VERSIONS),
    "wrong_token_fed": _vllm(Stage.INPUTS, "events", _RACE),
    "wrong_adapter": Kind(Stage.INPUTS, "events", "look at which adapters were loaded or unloaded just before"),
    "plan_mismatch": _vllm(Stage.FORWARD, "events", _RACE),
    "nonfinite": _vllm(
        Stage.FORWARD, "events", "look at the op that makes this checkpoint; in float16, try --dtype bfloat16"
    ),
    "rank_checkpoint": _vllm(
        Stage.FORWARD,
        "ranks",
        "serve with --disable-custom-all-reduce, or reorder the GPUs to see if the fault follows one",
    ),
    "frozen": _vllm(
        Stage.FORWARD, "events", "serve with --enforce-eager: if the fault disappears, a graph captured a stale buffer"
    ),
    "pair_split": Kind(
        Stage.FORWARD, "pairs", "put tapdump in both requests' ids, and run `tapreport compare` on their dumps"
    ),
    "unexplained": Kind(Stage.FORWARD, "pairs"),
    "sampler": Kind(
        Stage.SAMPLING, "events", "send the request alone: if it is then right, look at what shared its batch"
    ),
    "rank_sampled": Kind(
        Stage.SAMPLING, "ranks", "give the request a seed, and look for a rank_checkpoint note in the same step"
    ),
    "logprob_mismatch": _vllm(Stage.SAMPLING, "events", "send the request alone, and check --logprobs-mode"),
    "token_mismatch": Kind(Stage.SAMPLING, "events"),
    "text_mismatch": Kind(Stage.SAMPLING, "events"),
}
SECTIONS = ("pairs", "events", "ranks")

_UNKNOWN = Kind(Stage.SCHEDULER, "events")  # a cache event from a later recorder
_ROWS = {name: row for row, name in enumerate(KINDS)}


def section_of(kind: str) -> str:
    return KINDS.get(kind, _UNKNOWN).section


def advice_for(kind: str, engine: str) -> str | None:
    known = KINDS.get(kind, _UNKNOWN)
    return known.engine_advice.get(engine, known.advice)


def order_in_step(kind: str, checkpoint_index: int | None, after: str | None) -> tuple[int, int, int]:
    """A finding's sort key within its step. With `after`, it sorts just behind that kind, and not as its own."""
    name = after or kind
    row = 2 * _ROWS.get(name, len(_ROWS)) + (after is not None)
    return KINDS.get(name, _UNKNOWN).stage.value, -1 if checkpoint_index is None else checkpoint_index, row
