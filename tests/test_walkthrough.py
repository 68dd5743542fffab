"""Runs the commands of docs/walkthrough.md against `vllm serve`, with the fault that it describes."""

import re
import shlex
from pathlib import Path

import pytest

from fixtures import faults, server

pytestmark = pytest.mark.vllm

PAGE = (Path(__file__).parents[1] / "docs/walkthrough.md").read_text()
FAULT = faults.Fault("scale", layer=12, factor=3)
RIG_FLAGS = ["--enforce-eager", "--max-model-len", "256", "--max-num-seqs", "4", "--max-num-batched-tokens", "256"]


def test_the_walkthrough(tmp_path, cli, report, monkeypatch):
    (start, _), *steps = re.findall(r"```sh\n(.*?)\n```\n\n(?:```\n(.*?)\n```)?", PAGE, re.DOTALL)
    variable, _, _, *flags = shlex.split(start)
    env = dict([variable.split("=")]) | faults.environment([FAULT]) | {"VLLM_API_KEY": "dummy"}
    env["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # it starts sooner. test_serve.py has the default.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with server.serve(tmp_path, flags + RIG_FLAGS, env) as port:
        outputs = [
            cli(*shlex.split(command.replace("localhost:8000", f"127.0.0.1:{port}"))[1:]) for command, _ in steps
        ]
        again = report("probe", f"127.0.0.1:{port}", "vllm-tap", "--tokens", "504,3575,282", "--max-tokens", 6)

    assert [output.code for output in outputs] == [1, 0, 1], [output.out + output.err for output in outputs]
    for output, (_, shown) in zip(outputs, steps, strict=True):
        for line in shown.splitlines():  # the page leaves out, with "…", what changes from run to run
            assert re.search(".*".join(map(re.escape, line.split("…"))), output.out), output.out
    assert "L12.mlp.out" in (tmp_path / "fault.html").read_text()

    assert (again.json["pair"], again.json["decode_against_prefill"], again.rows["replay"]) == ("clean", "fault", 10)
    assert again.first("kind", "checkpoint", "last_good", "pos") == ("decode_mismatch", "L12.mlp.out", "L12.mlp.in", 3)
    compared = report(*shlex.split(again.findings[0]["next"])[1:])
    assert compared.first("checkpoint") == ("L12.mlp.out",)
    assert compared.findings[0]["evidence"]["pattern"]["factor"] == pytest.approx(3, rel=0.02)
