"""The checks go by what the header declares, and by names only where it declares nothing."""

import json
from dataclasses import replace

import pytest

from tapreport.tap.format import roles
from tapreport.tap.format.records import Checkpoint
from tests.toy import Ask, edit_lines, header, record


def zeroed(name):
    return lambda step, rank, rows, tensors: tensors[name].zero_()


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("L3.kv", ("kv", None, True, False)),
        ("L3.kv.scale", ("scale", None, False, False)),
        ("L3.idx.kv", ("kv", "indexer", True, True)),
        ("L3.mlp.in", ("block_in", "mlp", False, False)),
        ("L3.ssm.in", ("other", None, False, False)),
        ("L3.moe.route", ("route", "moe", False, False)),
        ("L3.moe.router", ("other", "moe", False, False)),
        ("logits", ("logits", None, False, False)),
    ],
)
def test_a_usual_name_supplies_its_role(name, meaning):
    checkpoint = Checkpoint(name)
    assert (checkpoint.role, checkpoint.block, checkpoint.rotary, checkpoint.rescaled) == meaning


@pytest.mark.parametrize(
    ("name", "role", "code"), [("L1.mlp.in", roles.KV, 1), ("L1.kv", roles.OTHER, 0), ("L1.kv", "later", 0)]
)
def test_zeros_are_a_fault_only_in_what_is_declared_a_cache_row(tap, report, name, role, code):
    table = [replace(each, role=role) if each.name == name else each for each in header().checkpoints]
    result = report(record(tap, [Ask("a")], zeroed(name), head={"checkpoints": table}))
    assert (result.code, *result.first("kind", "checkpoint")) == (code, "frozen", name)


def test_a_header_without_roles_gives_the_same_report(tap, report):
    def without_roles(lines):
        head = json.loads(lines[0])
        for checkpoint in head["checkpoints"]:
            for key in ("role", "block", "rotary", "rescaled"):
                del checkpoint[key]
        return [json.dumps(head).encode() + b"\n", *lines[1:]]

    declared = report(record(tap, [Ask("a")], zeroed("L1.kv")))
    edit_lines(tap / "tap-rank0.jsonl", without_roles)
    assert (declared.code, report(tap).json) == (1, declared.json)
