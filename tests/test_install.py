"""Installed away from the checkout, from a wheel and from a git URL, it records and reports."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fixtures.engines import Request
from fixtures.faults import Fault

pytestmark = pytest.mark.vllm

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.fixture
def source(tmp_path):
    """The working tree as a git repository of its own."""
    path = tmp_path / "source"
    shutil.copytree(ROOT, path, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "vllm-tap"))
    git = ["git", "-C", path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run(git + command, check=True)
    return path


def wheel(source):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", source / "dist", source], check=True)
    (path,) = (source / "dist").iterdir()
    modules = {name for name in zipfile.ZipFile(path).namelist() if ".dist-info/" not in name}
    files = (file for package in ("tap", "hooks", "analyze", "selftest") for file in (ROOT / package).rglob("*.*"))
    sources = [file for file in files if "__pycache__" not in file.parts]
    assert {"tapreport/hooks/py.typed", "tapreport/analyze/render/page.html.j2"} <= modules
    assert modules == {f"tapreport/{file.relative_to(ROOT)}" for file in sources}  # and so nothing of the rig
    return path


@pytest.mark.parametrize("origin", [wheel, lambda source: f"git+{source.as_uri()}"], ids=["wheel", "git"])
def test_an_installed_copy(source, tmp_path, record, tap, origin):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, origin(source)], check=True)
    shutil.rmtree(source)
    # The copy goes first on the path, and the finder of the checkout's editable install is taken away.
    prefer_copy = f"""
import sys
sys.path[:] = [{str(site)!r}, *(path for path in sys.path if "__editable__" not in path)]
sys.meta_path[:] = [finder for finder in sys.meta_path if "__editable__" not in getattr(finder, "__module__", "")]
import tapreport.hooks.vllm.plugin, tapreport.analyze.cli
assert all(m.__file__.startswith({str(site)!r}) for m in (tapreport.hooks.vllm.plugin, tapreport.analyze.cli))
"""
    twins = [Request(name, [1, 2, 3], {"max_tokens": 4}) for name in ("one", "two")]
    record("llama", twins, faults=[Fault("scale", "two", 3, layer=1)], setup=prefer_copy)
    script = f"{prefer_copy}\nimport runpy; runpy.run_path({str(site / 'bin' / 'tapreport')!r}, run_name='__main__')"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([sys.executable, "-c", script, tap, "--json"], cwd=tmp_path, env=env, capture_output=True)
    assert done.returncode == 1, done.stderr
    first = json.loads(done.stdout)["findings"][0]
    assert (first["step"], first["checkpoint"]) == (3, "L2.kv")
