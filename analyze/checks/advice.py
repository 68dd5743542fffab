"""The next step after each kind of fault, for the findings that have no better one. docs/reports.md says more."""

from dataclasses import replace

from ..findings import Finding

_IN_ORDER = "serve with --no-async-scheduling: if the fault goes, an update lost a race"
_NEXT = {
    "kv_changed": "look at what else ran in that step, and turn off any KV connector",
    "slot_shared": "look at what was freed just before, and serve with --no-async-scheduling",
    "bad_slot": "see whether the position opens a page, and try another attention backend or --block-size",
    "stale_block_table": _IN_ORDER,
    "state_changed": "turn off speculation, then prefix caching, then CUDA graphs",
    "plan_mismatch": _IN_ORDER,
    "position_break": "send the prompt in one chunk, and turn off speculation",
    "wrong_token_fed": _IN_ORDER,
    "host_dev_mismatch": "read the request's last few steps with --req and --steps",
    "sampler": "send the request alone: if it is then right, look at what shared its batch",
    "nonfinite": "look at the op that makes this checkpoint; in float16, try --dtype bfloat16",
    "frozen": "serve with --enforce-eager: if the fault goes, a graph captured a stale buffer",
    "pair_split": "put tapdump in both requests' ids, and run `tapreport compare` on their dumps",
    "rank_checkpoint": "serve with --disable-custom-all-reduce, or reorder the GPUs to see if the fault follows one",
    "rank_sampled": "give the request a seed, and look for a rank_checkpoint note in the same step",
    "rank_fed": _IN_ORDER,
    "rank_rows": "compare the versions in the ranks' headers",
    "rank_slots": "compare the versions in the ranks' headers",
    "weights_differ": "see that every update reaches every rank, and run `tapreport weights diff` on the hosts' files",
    "weights_unchanged": "compare the names that were sent with those in the tap's live_weights line",
    "weights_lost": "load the weights again after waking up",
}


def advised(finding: Finding) -> Finding:
    if finding.next or finding.severity != "fault":
        return finding
    return replace(finding, next=_NEXT.get(finding.kind))
