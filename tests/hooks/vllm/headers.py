"""Rank 0's header, as it is on disk."""

import json


def header_of(tap):
    return json.loads((tap / "tap-rank0.jsonl").read_text().partition("\n")[0])


def checkpoints(tap):
    return [checkpoint["name"] for checkpoint in header_of(tap)["checkpoints"]]
