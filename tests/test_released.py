"""What release a383e56 promised: its files still open, and its flags, exit codes, JSON keys and functions still work.

That release wrote the stored taps and the scan's CSV. Never write them again.
"""

import csv
import hashlib
import inspect
import json
import os
import shutil

import pytest
import typer

from tapreport.analyze.cli.app import build_app
from tapreport.hooks import add_checkpoint
from tapreport.hooks.reference import record
from tapreport.tap.settings import VARIABLES
from tests import glm53
from tests.released import FIXTURES, missing_keys

TAPS, SCAN = FIXTURES / "taps", FIXTURES / "scans" / "format1"
DUMP = TAPS / "format1-pipeline" / "vec-rank1-step3.pt"
WEIGHTS = SCAN / "model.safetensors"

FLAGS = {
    "": "--version --install-completion --show-completion",
    "report": "--steps --req --all-pairs --run --tokenizer --html --json --compare --pos --rel",
    "compare": "--pos --req --rel --json",
    "diff": "--steps --req --run --good-run --tokenizer --html --json",
    "reference": "--model --device --trust-remote-code --steps --req --run --tokenizer --html --json",
    "probe": "--prompt --tokens --max-tokens --model --timeout --json",
    "weights verify": "--scan-finite --require-file --metrics --expected-step --json",
    "weights scan": "--csv --large --json",
    "weights diff": "--map --json",
}
# Each case's exit code, and its arguments.
COMMANDS = {
    "report": (1, TAPS / "format1", "--all-pairs"),
    "report ledger": (1, TAPS / "format1-ledger"),
    "report states": (1, TAPS / "format1-states"),
    "report clean": (0, TAPS / "format1-drafts"),
    "report nothing": (3, TAPS / "format1-healthy", "--steps", "100-"),
    "report error": (2, TAPS / "nowhere"),
    "report --compare": (1, "--compare", DUMP, DUMP, "--pos", 4, "--rel", 0.01),
    "compare": (1, "compare", DUMP, DUMP, "--pos", 4),
    "diff": (1, "diff", TAPS / "format1-healthy", TAPS / "format1-pipeline"),
    "weights verify": (0, "weights", "verify", WEIGHTS),
    "weights verify fault": (1, "weights", "verify", WEIGHTS, "--scan-finite"),
    "weights scan": (1, "weights", "scan", WEIGHTS),
    "weights diff": (0, "weights", "diff", WEIGHTS, WEIGHTS),
}


def test_a_tap_with_tp_segments_ledger_events_and_live_weights(report):
    result = report(TAPS / "format1-ledger")
    assert [(fault["kind"], fault["step"]) for fault in result.faults] == [
        ("kv_changed", 5),
        ("weights_differ", 9),
        ("rank_checkpoint", 9),
    ]
    assert result.first("req", "pos", "checkpoint", "ranks") == ("victim-9d04d84e", 1, "L2.kv", [0, 1])
    assert (result.findings[0]["evidence"]["slot"], result.json["steps"]) == (97, {"first": 1, "last": 10, "count": 10})
    covered = {"cache": 551, "prefix": 32, "nonfinite": 25, "frozen": 17, "sampler": 21, "weights": 132}
    assert (
        result.rows.items() >= (covered | dict.fromkeys(["counters", "positions", "fed", "slots", "ranks"], 67)).items()
    )


def test_a_tap_with_drafts_and_recurrent_states(report):
    result = report(TAPS / "format1-drafts")
    assert (result.code, result.faults) == (0, [])
    covered = {"pairs": 11, "positions": 34, "fed": 22, "cache": 88, "state": 6, "sampler": 8, "weights": 26}
    assert result.rows.items() >= covered.items()


def test_a_tap_with_a_changed_recurrent_state(report):
    result = report(TAPS / "format1-states")
    expected = "state_changed", 3, "victim-b9ecc42b", 5, "L0.state", "first-81a633b6"
    assert result.first("kind", "step", "req", "pos", "checkpoint", "other_req") == expected
    assert result.rows.items() >= {"counters": 13, "cache": 40, "state": 6, "sampler": 8, "weights": 35}.items()


def test_a_tap_with_pipeline_stages_and_its_dump(report):
    result = report(TAPS / "format1-pipeline")
    expected = "pair_split", 3, 1, 4, "L1.mlp.out", "L1.moe.route"
    assert result.first("kind", "step", "rank", "pos", "checkpoint", "last_good") == expected
    assert result.rows.items() >= {"pairs": 4, "fed": 12, "cache": 36, "sampler": 8, "weights": 31}.items()
    assert report("compare", DUMP, DUMP, "--pos", 4).first("kind", "checkpoint") == ("dump_mismatch", "L1.mlp.out")


def test_a_diff_of_two_stored_taps(report):
    assert report(TAPS / "format1-healthy").code == 0
    result = report("diff", TAPS / "format1-healthy", TAPS / "format1-pipeline")
    assert result.first("kind", "step", "pos", "checkpoint") == ("run_mismatch", 3, 4, "L1.mlp.out")
    assert result.findings[0]["evidence"]["pattern"] == {"name": "scaled", "factor": pytest.approx(1.5, rel=0.01)}
    assert result.rows.items() >= {"rows": 8, "logprobs": 5, "weights": 21}.items()


def test_a_scan_resumes_from_the_stored_csv(report, tmp_path):
    weights, table = (shutil.copy(SCAN / name, tmp_path) for name in ("model.safetensors", "scan.csv"))
    # The release left this stamp beside the table. It holds an inode and a time, so no copy of it can be stored.
    stat = (tmp_path / "model.safetensors").stat()
    files = [("model.safetensors", stat.st_size, f"{stat.st_ino} {stat.st_mtime_ns}")]
    (tmp_path / "scan.csv.source").write_text(hashlib.sha256(repr((files, 100.0)).encode()).hexdigest())
    resumed = report("weights", "scan", weights, "--csv", table)
    assert sorted(resumed.kinds) == ["large_weight", "nonfinite_weight", "resumed"]
    assert "6 of 6 rows" in resumed.out
    assert resumed.json["tensors"] == report("weights", "scan", weights).json["tensors"]
    with (SCAN / "scan.csv").open(encoding="utf-8") as old, (tmp_path / "scan.csv").open(encoding="utf-8") as new:
        assert all(now.items() >= then.items() for then, now in zip(*map(csv.DictReader, (old, new)), strict=True))


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name):
    command = typer.main.get_command(build_app())
    for word in name.split():
        command = command.commands[word]
    assert {flag for parameter in command.params for flag in parameter.opts} >= set(FLAGS[name].split())


def test_variables():
    names = ("", "_DIR", "_REQ", "_ROWS", "_VECTORS", "_MAX_MB", "_AUDIT_MB", "_CHECKPOINTS")
    assert set(VARIABLES) >= {f"VLLM_TAP{name}" for name in names}


@pytest.mark.parametrize("case", COMMANDS)
def test_exit_codes_and_json_keys(cli, report, case):
    code, *args = COMMANDS[case]
    result = report(*args)
    assert (result.code, cli(*args).code) == (code, code)
    assert result.json["verdict"] == {0: "clean", 1: "fault"}.get(code, "inconclusive")
    assert missing_keys(case, result.json) == set()


def test_the_json_keys_of_a_glm53_report(tap, report):
    assert missing_keys("glm53", report(glm53.write(tap, ("cps", "L1.moe_experts.in0", 2), 7)).json) == set()


@pytest.mark.vllm
def test_record_and_the_json_keys_of_reference(tmp_path, tap, report):
    import torch
    from transformers import AutoModelForCausalLM

    from fixtures import models

    model = AutoModelForCausalLM.from_pretrained(models.save("llama", tmp_path)["model"])
    with record(model=model, folder=str(tap), level="ops", dumps=True, max_rows=16):
        model(torch.tensor([[5, 9, 200]]))
    result = report("reference", tap)
    assert (result.code, result.rows["rows"], missing_keys("reference", result.json)) == (0, 3, set())


def test_add_checkpoint(monkeypatch):
    monkeypatch.setenv("VLLM_TAP_CHECKPOINTS", "")
    add_checkpoint(name="mlp.act", module="mlp.act_fn", after="mlp.in", layout="sharded", entering=True)
    (stored,) = json.loads(os.environ["VLLM_TAP_CHECKPOINTS"])
    assert stored == {
        "name": "mlp.act",
        "module": "mlp.act_fn",
        "after": "mlp.in",
        "layout": "sharded",
        "entering": True,
    }


@pytest.mark.parametrize(
    ("function", "positional", "defaults"),
    [
        (add_checkpoint, ["name", "module"], {"layout": "local", "entering": False}),
        (record, ["model", "folder"], {"level": "deep", "dumps": False, "max_rows": 8192}),
    ],
)
def test_signatures(function, positional, defaults):
    parameters = inspect.signature(function).parameters
    assert list(parameters)[: len(positional)] == positional
    assert {name: parameters[name].default for name in defaults} == defaults
