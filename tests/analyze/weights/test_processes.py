"""Whole processes: torchrun, an S3 server, a kill, and peak memory. Everything stays on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import time

import pytest
import torch

from tests.analyze.weights import made

pytestmark = pytest.mark.slow

WEIGHTS = ["-m", "tapreport.analyze", "weights"]


@pytest.fixture
def tensors():
    found = made.small_model() | {"big": made.randn(3000, 2000)}  # most of the bytes, so the ranks must share it
    found["big"][2999, 7] = torch.nan
    return found


def torchrun(*args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launch, *WEIGHTS, *map(str, args), "--json"]
    return subprocess.run(
        command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True, timeout=200
    )


def test_two_ranks_scan_as_one_process_does(weights, tensors, tmp_path):
    path = made.distributed(tmp_path / "w", tensors)
    alone = weights("scan", path, "--csv", tmp_path / "one.csv")
    shared = torchrun("scan", path, "--csv", tmp_path / "two.csv")
    assert (shared.returncode, json.loads(shared.stdout)) == (1, alone.json)
    assert (tmp_path / "two.csv").read_bytes() == (tmp_path / "one.csv").read_bytes()
    assert min(map(float, re.search(r"work: (\S+), (\S+) MB", shared.stderr).groups())) > 3


def test_two_ranks_diff_as_one_process_does(weights, tensors, tmp_path):
    a = made.distributed(tmp_path / "a", tensors)
    tensors["big"][[5, 2990], 3] += 1
    b = made.sharded(tmp_path / "b", tensors | {"lm_head.weight": tensors["lm_head.weight"] * 2})
    alone = weights("diff", a, b)
    assert len(alone.faults) == 2 and json.loads(torchrun("diff", a, b).stdout) == alone.json


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """A client of a moto server, which is the only one that this process can then reach."""
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy")
    ]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
    }.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    yield s3fs.S3FileSystem(skip_instance_cache=True)
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def test_s3_gives_the_local_result_by_ranged_reads(weights, s3, tensors, tmp_path, monkeypatch):
    s3.mkdir("models")
    paths = [save(tmp_path / save.__name__, tensors) for save in (made.sharded, made.pt, made.distributed)]
    for path in paths:
        s3.put(str(path), f"models/{path.name}", recursive=True)
    asked, call = [], type(s3)._call_s3

    def watched(self, method, *args, **options):
        asked.extend([options.get("Range")] if method == "get_object" else [])
        return call(self, method, *args, **options)

    monkeypatch.setattr(type(s3), "_call_s3", watched)
    for path in paths:
        url = f"s3://models/{path.name}"
        assert weights("scan", url).json == weights("scan", path).json | {"path": url}
    assert weights("diff", "s3://models/sharded/", paths[1]).code == 0
    spans = [int(last) - int(first) for first, last in (re.findall(r"\d+", header) for header in asked)]
    assert spans and max(spans) <= 8 << 20
    outcome = weights("verify", "s3://models/sharded", "--require-file", "STABLE")
    assert (outcome.kinds, outcome.rows["config"]) == (["missing_file"], 1)
    for url in ("s3://models/nothing", "s3://no-bucket/model"):
        outcome = weights("scan", url)
        assert outcome.code == 2 and f"{url} does not exist" in outcome.err


def test_a_killed_scan_loses_and_repeats_no_row(weights, tmp_path):
    w, out = made.randn(1000, 1000, dtype=torch.float32), tmp_path / "scan.csv"
    path = made.pt(tmp_path / "w", {f"w{number}": w for number in range(100)})
    with subprocess.Popen([sys.executable, *WEIGHTS, "scan", path, "--csv", out], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (out.exists() and out.read_bytes().count(b"\n") > 3):
            time.sleep(0.005)
        process.kill()
    assert 3 < out.read_bytes().count(b"\n") < 101
    assert weights("scan", path, "--csv", out).kinds == ["resumed"]
    assert [line.split(",")[0] for line in out.read_text().splitlines()[1:]] == [f"w{number}" for number in range(100)]


def test_a_tensor_larger_than_the_memory_limit_and_no_torch(tmp_path):
    path = made.pt(tmp_path / "w", {"w": torch.ones(10_000, 16_000, dtype=torch.bfloat16).T})
    script = """
import re, sys
from tapreport.analyze.cli import main
for args in (["verify", "--scan-finite"], ["scan"], ["diff", sys.argv[1]]):
    try:
        main(["weights", *args, sys.argv[1]])
    except SystemExit as stop:
        assert stop.code == 0
assert "torch" not in sys.modules
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    peak_kb = int(subprocess.check_output([sys.executable, "-c", script, path], text=True).split()[-1])
    size = path.stat().st_size
    path.unlink()
    assert peak_kb * 1024 < 300e6 < size
