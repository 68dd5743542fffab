import gc
import os
import subprocess
import sys
import tracemalloc
from importlib.metadata import version
from pathlib import Path

import pytest
import typer
from tokenizers import Tokenizer, models

from tapreport.analyze import checks
from tapreport.analyze.checks.base import Check
from tapreport.analyze.checks.query import Query
from tapreport.analyze.checks.run import build_report
from tapreport.analyze.cli.app import build_app
from tests.toy import TWINS, Ask, record, scale

SPLIT = scale(3, 4, "two", "L1.kv")


def test_a_clean_report_says_what_was_and_was_not_checked(tap, cli, report):
    result = report(record(tap))
    assert (result.code, result.json["verdict"]) == (0, "clean")
    assert result.rows.items() >= {"pairs": 10, "counters": 29, "nonfinite": 29, "sampler": 24}.items()
    assert "ranks: one rank file" in result.unchecked
    text = cli(tap).out
    assert text.startswith("CLEAN")
    headings = [line.split("  ")[0] for line in text.splitlines()[3:] if line and not line.startswith(" ")]
    assert headings == ["pairs", "events", "ranks", "tokens", "checked", "not checked"]


def test_a_finding_has_every_promised_key(tap, cli, report):
    keys = {"kind", "severity", "step", "rank", "req", "pos", "layer", "checkpoint", "last_good", "message"}
    assert report(record(tap, TWINS, SPLIT)).findings[0].keys() >= keys
    assert cli(tap).out.splitlines()[0] == "FAULT  twins split at L1.kv    step 4 · rank 0 · position 5"


@pytest.mark.parametrize(("steps", "read"), [("2-3", (2, 3)), ("6-", (6, 8)), ("-2", (1, 2)), ("5", (5, 5))])
def test_steps(tap, report, steps, read):
    result = report(record(tap), "--steps", steps)
    assert (result.code, result.json["steps"]["first"], result.json["steps"]["last"]) == (0, *read)
    assert "--steps left" in result.unchecked


def test_req(tap, report):
    record(tap, TWINS, SPLIT)
    assert [report(tap, "--req", req).code for req in ("two", "one", "other")] == [1, 1, 0]
    assert [line["req"] for line in report(tap, "--req", "other").json["tokens"]] == ["other"]
    assert report(tap, "--req", "other").rows.items() >= {"counters": 9, "nonfinite": 9, "sampler": 8}.items()


def test_selecting_nothing_is_not_clean(tap, report):
    assert report(record(tap), "--steps", "100-").code == 3
    result = report(tap, "--req", "othre")
    assert (result.code, "The nearest ids: other," in result.json["error"]) == (2, True)


def test_bad_usage(tap, tmp_path, cli):
    record(tap)
    for args, cause in [
        ((tap, "--steps", "9-3"), "--steps"),
        ((tap / "nowhere",), "does not exist"),
        ((tap, "--tokenizer", tmp_path), "--tokenizer"),
        ((tap, "--nonsense"), "--nonsense"),
        (("comapre", "a.pt", "b.pt"), "did you mean `tapreport compare`"),
        (("--all-pairs",), "name a tap folder"),
    ]:
        result = cli(*args)
        assert (result.code, result.out, cause in result.err) == (2, "", True)


def test_tokens_as_text(tap, tmp_path, cli, report):
    Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, "w0")).save(str(tmp_path / "tokenizer.json"))
    line = report(record(tap, head={"tokenizer": str(tmp_path)})).json["tokens"][0]
    assert line["prompt_text"] == "w1 w2 w3"
    assert line["text"] == " ".join(f"w{token['token']}" for token in line["tokens"])
    assert [(token["step"], token["pos"]) for token in line["tokens"]] == [(step, step + 1) for step in range(1, 9)]
    assert line["text"] in cli(tap).out


def test_version(cli):
    assert (cli("--version").code, cli("--version").out) == (0, f"tapreport {version('tapreport')}\n")


def test_every_help_has_an_example(cli):
    def paths(command, path=()):
        yield path
        for name, sub in getattr(command, "commands", {}).items():
            yield from paths(sub, (*path, name))

    found = list(paths(typer.main.get_command(build_app())))
    assert ("report",) in found
    assert [path for path in found if "Example: " not in cli(*path, "--help").out] == []


@pytest.mark.slow
def test_bash_completes_commands_and_flags():
    script = """
        eval "$(tapreport --show-completion)"
        try() { COMP_WORDS=(tapreport "$@"); COMP_CWORD=$#; _tapreport_completion tapreport; echo "${COMPREPLY[@]}"; }
        try com; try compare --p; try vllm-tap --st
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["compare", "--pos", "--steps"], done.stderr


def test_a_report_imports_neither_torch_nor_vllm(tap):
    command = [sys.executable, "-X", "importtime", "-m", "tapreport.analyze", record(tap, head={"model": "org/name"})]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "vllm", "transformers"}


@pytest.mark.slow
def test_memory_does_not_grow_with_the_tap(tmp_path, monkeypatch):
    held = []
    buffers = {
        "checks.twins.index": ["_MOST_WAITING", "_MOST_LOADED_BYTES"],
        "result.output_store": ["_MOST_WAITING"],
        "result.prompt_store": ["_MOST_REMEMBERED"],
        "result.request_store": ["_MOST_REMEMBERED"],
    }

    class Gauge(Check):
        def on_step(self, group):
            pass

        def coverage(self):
            sys._clear_type_cache()  # it keeps up to 4,096 attribute names that numpy has made
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
            return []

    for module, limits in buffers.items():
        for limit in limits:
            monkeypatch.setattr(f"tapreport.analyze.{module}.{limit}", 8)
    monkeypatch.setattr(checks, "CHECKS", [Gauge, *checks.CHECKS])
    for requests in (4, 100, 400):  # the first fills caches
        asks = [Ask(f"r{i}", (i // 2, 1), start=i + 1, steps=3) for i in range(requests)]
        splits = (scale(3, i + 2, f"r{i}", "L1.kv") for i in range(0, requests, 4))
        folder = record(tmp_path / str(requests), asks, *splits)
        tracemalloc.start()
        result = build_report(folder, Query(all_pairs=True))
        tracemalloc.stop()
        assert sum(1 for _ in result.findings) == requests // 4
        assert sum(1 for _ in result.timelines.requests()) == requests
    assert held[2] < held[1] + 30_000
