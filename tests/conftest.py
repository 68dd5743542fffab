import json
import os
from dataclasses import dataclass

import pytest
import torch

from fixtures.engines import Engines
from tapreport.analyze.cli.app import main

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)  # a bare NaN is not strict JSON

    @property
    def findings(self):
        return self.json["findings"]

    @property
    def faults(self):
        return [finding for finding in self.findings if finding["severity"] == "fault"]

    @property
    def kinds(self):
        return [finding["kind"] for finding in self.findings]

    @property
    def rows(self):
        """The checks that ran, and the rows that each covered."""
        return {check["name"]: check["rows"] for check in self.json["checks"] if check["ran"]}

    @property
    def unchecked(self):
        return "\n".join(f"{c['name']}: {c['reason']}" for c in self.json["checks"] if not c["ran"])

    def first(self, *keys):
        return tuple(self.findings[0][key] for key in keys)


@pytest.fixture
def cli(capfd):
    def run(*args):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Outcome(stop.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def report(cli):
    return lambda *args: cli(*args, "--json")


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    with Engines(tmp_path_factory.mktemp("engines")) as running:
        yield running


@pytest.fixture
def tap(tmp_path):
    return tmp_path / "tap"


@pytest.fixture
def record(engines, tap):
    """Serves requests on real vLLM with the tap on."""

    def run(model, requests, level="light", env=None, **options):
        return engines.run(model, requests, env={"VLLM_TAP": level, "VLLM_TAP_DIR": str(tap)} | (env or {}), **options)

    return run
