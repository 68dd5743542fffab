"""Writes small taps in the glm53 format."""

import json

REQS = ["cmpl-a", "cmpl-b", "cmpl-c"]
REPLICATED = ["L0.mlp.in0", "L0.mlp.out0", "L1.mla.cache_reread", "L1.moe_experts.in0", "L1.mlp.out0#1"]
PER_RANK = ["L0.kda.rec_before", "L1.mla.q", "L1.moe_experts.out0"]


def healthy(step, rank):
    pos = 20 + step
    row = {"pos": pos, "tok": 100 + step, "seq_dev": pos + 1, "nc_host": pos, "nc_dev": pos}
    return {
        "step": step,
        "rank": rank,
        "t": 1000.0 + step,
        "n_tokens": 3,
        "n_reqs": 3,
        "rows": [{"i": i, "req": req, **row} for i, req in enumerate(REQS)],
        "pairs": [{"a": REQS[0], "b": REQS[1], "pos": pos, "first_diff": None, "ndiff": 0, "diffs": [], "ncp": 8}],
        "fed": {req: [101 + step] if rank % 2 else 101 + step for req in REQS},
        "nc_after": dict.fromkeys(REQS, pos + 1),
        "sampled0": dict.fromkeys(REQS, 101 + step),
        "cps": {name: [-(2**63) + step] * 3 for name in REPLICATED} | {name: [rank] * 3 for name in PER_RANK},
        "ints": {"L1.mla.slot@1": [pos, 1000 + pos, 2000 + pos], "L1.mla.other": [rank]},
        "sample": [{"req": req, "argmax": 101 + step, "top2": 1, "gap": 0.5, "sampled": 101 + step} for req in REQS],
    }


def write(tap, path=(), value=None, on=(2,), ranks=(0, 1, 2, 3), later=0):
    """Appends a run of 6 steps. At step 4, on the ranks `on`, the item at `path` is set to `value`."""
    tap.mkdir(exist_ok=True)
    for rank in ranks:
        records = [healthy(step, rank) | {"t": 1000.0 + later + step} for step in range(1, 7)]
        if path and rank in on:
            target = records[3]
            for key in path[:-1]:
                target = target[key]
            target[path[-1]] = value
        with (tap / f"tap-rank{rank}.jsonl").open("a") as file:
            for line in [{"header": True, "rank": rank, "tp": 1 if rank < 0 else 4}, *records]:
                print(json.dumps(line), file=file)
    return tap
