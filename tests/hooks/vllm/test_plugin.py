"""Start-up, and what happens when the tap or the engine breaks."""

import os
import subprocess
import sys

import pytest

from fixtures.engines import Request
from fixtures.faults import Fault

REQUESTS = [Request(name, [5, 9, 200], {"max_tokens": 5}) for name in ("a", "b")]


@pytest.mark.parametrize("environ", [{}, {"VLLM_TAP": "0"}])
def test_off_imports_nothing_heavy(environ):
    code = "import sys, tapreport.hooks.vllm.plugin as p; p.register()\n"
    code += "print({'numpy', 'torch', 'vllm'} & set(sys.modules))"
    env = {name: value for name, value in os.environ.items() if name != "VLLM_TAP"} | environ
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "set()\n"


@pytest.mark.vllm
@pytest.mark.parametrize(("name", "value"), [("VLLM_TAP", "loud"), ("VLLM_TAP_ROWS", "x"), ("VLLM_TAP_DIR", __file__)])
def test_a_bad_setting_stops_start_up(record, name, value):
    result = record("llama", REQUESTS, env={name: value}, check=False)
    assert f"{name}='{value}'" in result.error
    assert "Loading model" not in result.log


@pytest.mark.vllm
def test_our_variables_stay_out_of_the_compile_key(record):
    setup = """
import vllm.envs, vllm.entrypoints.llm
generate = vllm.entrypoints.llm.LLM.__init__
def init(*args, **kwargs):
    generate(*args, **kwargs)
    print("factors:", [name for name in vllm.envs.compile_factors() if name.startswith("VLLM_TAP")])
vllm.entrypoints.llm.LLM.__init__ = init
"""
    assert "factors: []" in record("llama", REQUESTS, engine={"fail_on_environ_validation": True}, setup=setup).log


@pytest.mark.vllm
def test_an_unsupported_runner_is_said_and_serving_goes_on(record, tap, report):
    setup = "from vllm.v1.worker.gpu.model_runner import GPUModelRunner as r; r.__module__ = 'another.runner'"
    result = record("llama", REQUESTS, setup=setup)
    assert len(result.tokens["a"]) == 5
    assert "rank 0 is NOT RECORDING: the model runner" in result.log
    assert (report(tap).code, "is unsupported" in report(tap).findings[0]["message"]) == (3, True)


@pytest.mark.vllm
def test_an_unsupported_version_is_said(record, tap, report):
    assert (
        "vLLM 0.99.0 is unsupported" in record("llama", REQUESTS, setup="import vllm; vllm.__version__ = '0.99.0'").log
    )
    assert (report(tap).kinds, report(tap).rows["pairs"]) == (["recorder_warning"], 7)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("target", "lost"),
    [
        ("tapreport.tap.capture.step_buffer.geometry_of_rows", "a checkpoint"),
        ("tapreport.tap.capture.step_buffer.StepBuffer.begin", "the whole step"),
        ("tapreport.tap.writer.inspector.assemble", "the whole step"),
    ],
)
def test_an_error_in_the_tap_never_reaches_the_server(engines, record, tap, report, target, lost):
    setup = f"from unittest.mock import patch; patch({target!r}, side_effect=MemoryError('planted')).start()"
    setup += "; patch('tapreport.tap.recorder.CAN_SHARE', False).start()" * (".writer." in target)  # in this process
    broken, off = record("llama", REQUESTS, "deep", setup=setup), engines.run("llama", REQUESTS)
    assert (broken.tokens, broken.logprobs) == (off.tokens, off.logprobs)
    result = report(tap)
    assert result.code == 3
    assert any(lost in finding["title"] and "MemoryError: planted" in finding["message"] for finding in result.findings)
    assert ("pairs" in result.rows) == (lost == "a checkpoint")  # the cache rows are read by other code


@pytest.mark.vllm
def test_the_steps_before_an_engine_crash_are_kept(record, tap, report):
    assert "planted crash" in record("llama", REQUESTS, faults=[Fault("crash", step=4)], check=False).error
    result = report(tap)
    assert (result.code, result.json["steps"]["last"], *result.first("step")) == (3, 3, 4)
    assert "engine raised RuntimeError: planted crash" in result.findings[0]["message"]
