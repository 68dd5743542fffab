"""Users' own checkpoints."""

import json
import os

import pytest

from fixtures.engines import Request
from fixtures.faults import Fault
from tapreport.hooks import add_checkpoint
from tapreport.hooks.common.custom import VARIABLE, read_custom_checkpoints
from tapreport.tap.settings import SettingError
from tests.hooks.vllm.headers import checkpoints

TWINS = [Request(name, [5, 9, 200], {"max_tokens": 4}) for name in ("twin-a", "twin-b", "victim")]
ACT = {"name": "mlp.act", "module": "mlp.act_fn", "after": "mlp.in"}
CALL = """
from tapreport.hooks import add_checkpoint

add_checkpoint("mlp.act", "mlp.act_fn", after="mlp.in", layout="sharded")
"""


@pytest.fixture
def no_custom_checkpoints(monkeypatch):
    monkeypatch.setenv(VARIABLE, "")


@pytest.mark.vllm
def test_the_documented_call_narrows_a_fault(record, tap, report, pytestconfig):
    assert CALL in (pytestconfig.rootpath / "docs/support.md").read_text()
    fault = Fault("scale", "victim", 3, layer=2, module="mlp.gate_up_proj")
    served = record("mistral", TWINS, "deep", engine={"tensor_parallel_size": 2}, setup=CALL, faults=[fault])
    assert "Unknown vLLM environment variable" not in served.log
    result = report(tap)
    assert result.first("kind", "step", "last_good", "checkpoint") == ("pair_split", 3, "L2.mlp.in", "L2.mlp.act")
    assert ("checkpoints:" in result.unchecked, report(tap, "--steps", "1-2").code) == (False, 0)


@pytest.mark.vllm
def test_one_that_fits_nowhere_is_said_and_the_rest_are_taken(record, tap, report):
    custom_checkpoints = [
        ACT | {"name": "mlp.gates", "entering": True},
        ACT,
        ACT | {"name": "typo", "module": "mlp.actfn"},
        ACT | {"name": "lost", "after": "mlp.middle"},
        ACT | {"name": "resid"},
    ]
    served = record("llama", TWINS, "deep", env={VARIABLE: json.dumps(custom_checkpoints)})
    order = checkpoints(tap)
    assert order[order.index("L3.mlp.in") :][:4] == ["L3.mlp.in", "L3.mlp.gates", "L3.mlp.act", "L3.mlp.out"]
    result = report(tap)
    for name, why in [("typo", "nearest are mlp.act_fn"), ("lost", "no checkpoint mlp.middle"), ("resid", "already")]:
        assert f"your checkpoint {name} is NOT RECORDED" in served.log
        assert any(f"your checkpoint {name}" in line and why in line for line in result.unchecked.splitlines())
    assert (result.code, "not taken" in result.unchecked) == (0, False)


@pytest.mark.vllm
def test_under_compilation(record, tap, tmp_path, report):
    env = {"TORCH_COMPILE_DISABLE": "0", "VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    engine = {
        "enforce_eager": False,
        "compilation_config": {"backend": "eager", "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False}},
    }
    record("mistral", TWINS, "deep", env, engine=engine, config={"num_hidden_layers": 1}, setup=CALL)
    assert any("'L0.mlp.act'" in graph.read_text() for graph in tmp_path.rglob("computation_graph.py"))
    assert "L0.mlp.act" in checkpoints(tap)
    assert (report(tap).code, "checkpoints:" in report(tap).unchecked) == (0, False)


@pytest.mark.vllm
def test_a_bad_variable_stops_start_up(record):
    served = record("llama", TWINS, "deep", env={VARIABLE: "mlp.act_fn"}, check=False)
    assert f"{VARIABLE} is not valid" in served.error
    assert "Loading model" not in served.log


def test_a_call_may_be_repeated_but_not_contradicted(no_custom_checkpoints):
    add_checkpoint(**ACT)
    add_checkpoint(**ACT)
    with pytest.raises(ValueError, match="given twice"):
        add_checkpoint(**ACT, entering=True)
    assert [custom.name for custom in read_custom_checkpoints(os.environ)] == ["mlp.act"]


def test_a_call_after_the_model_has_loaded(no_custom_checkpoints, monkeypatch):
    monkeypatch.setattr("tapreport.hooks.common.custom._frozen", True)
    with pytest.raises(RuntimeError, match="too late"):
        add_checkpoint(**ACT)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("mlp.act", "use JSON such as"),
        (json.dumps({"name": "a"}), "missing required field `module`"),
        (json.dumps([ACT | {"module": "model.layers.3.mlp"}]), "module must be dotted words without the layer"),
        (json.dumps([ACT | {"after": 3}]), r"Expected `str`, got `int` - at `\$\[0\].after`"),
        (json.dumps([ACT | {"layout": "split"}]), "layout must be one of"),
        (json.dumps([ACT | {"entering": "yes"}]), r"Expected `bool`, got `str` - at `\$\[0\].entering`"),
    ],
)
def test_a_bad_variable_is_explained(value, words):
    with pytest.raises(SettingError, match=words):
        read_custom_checkpoints({VARIABLE: value})
