"""The other files that a loader, or a resumed run, reads."""

import shutil

import pytest
import torch

from tests.analyze.weights import made, tiny
from tests.analyze.weights.made import randn, small_model

HEAD = "lm_head.weight"


def faults(outcome):
    return [(finding["kind"], finding["file"]) for finding in outcome.faults]


@pytest.mark.parametrize(("shards", "stray"), [(1, "model_old.safetensors"), (3, "model.safetensors")])
def test_a_stray_file_is_a_fault_if_it_would_load_other_values(weights, tmp_path, shards, stray):
    folder = made.export(tmp_path / "w", tensors := small_model(), shards=shards)
    made.safetensors(folder / stray, tensors)
    outcome = weights("verify", folder)
    assert (outcome.code, outcome.kinds) == (0, ["stray_file"])
    made.safetensors(folder / stray, tensors | {HEAD: randn(21, 8)})
    assert weights("verify", folder).first("severity", "file", "tensor") == ("fault", stray, HEAD)


@pytest.mark.parametrize(("shards", "other"), [(3, "model_old.safetensors"), (1, "model.fp16.safetensors")])
def test_a_file_that_no_loader_picks_is_a_note(weights, tmp_path, shards, other):
    folder = made.export(tmp_path / "w", small_model(), shards=shards)
    made.safetensors(folder / other, small_model())
    outcome = weights("verify", folder)
    assert (outcome.code, outcome.kinds) == (0, ["other_files"])


@pytest.mark.parametrize(("save", "name"), [(made.safetensors, "consolidated.safetensors"), (made.pt, "optimizer.pt")])
def test_a_companion_is_checked_as_the_model_is(weights, tmp_path, save, name):
    folder = made.sharded(tmp_path / "w", small_model())
    save(folder / name, {"w": randn(4, 4)})
    outcome = weights("verify", folder, "--scan-finite")
    assert (outcome.kinds, outcome.rows["other files"], outcome.json["finite_scanned_elements"]) == ([], 1, 616)
    save(folder / name, {"w": torch.full((4, 4), torch.nan)})
    assert faults(weights("verify", folder, "--scan-finite")) == [("nonfinite_weight", name)]
    made.cut_short(folder / name, 30)
    assert faults(weights("verify", folder)) == [("truncated_shard", name)]


@pytest.fixture
def sharded_state(saved):
    """As vLLM's ShardedStateLoader names its files. Each of three ranks has a third of the vocabulary, in two parts."""
    tensors = tiny.tensors(folder := saved())
    (folder / "model.safetensors").unlink()
    for rank in range(3):
        items = [(name, t.chunk(3)[rank] if t.ndim == 2 else t) for name, t in tensors.items()]
        for part in range(2):
            made.safetensors(folder / f"model-rank-{rank}-part-{part}.safetensors", dict(items[part::2]))
    return folder


@pytest.mark.slow
def test_vllms_files_for_each_rank(weights, sharded_state, saved, tmp_path):
    assert weights("verify", sharded_state, "--scan-finite").kinds == []
    assert weights("diff", sharded_state, sharded_state).code == 0
    assert "each rank's own slices" in weights("diff", sharded_state, saved()).err
    for number, lost in enumerate(["rank-0-*", "rank-2-*", "rank-1-part-0.*", "rank-1-part-1.*"]):
        files = sorted(shutil.copytree(sharded_state, tmp_path / str(number)).glob(f"model-{lost}"))
        for file in files:
            file.unlink()
        (finding,) = weights("verify", tmp_path / str(number)).faults
        assert files[0].name in finding["message"]


def test_formats_that_are_refused_by_name(weights, tmp_path):
    for folder in ("gguf", "pipeline"):
        (tmp_path / folder).mkdir()
    (tmp_path / "gguf" / "model.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(16))
    shutil.copy(tmp_path / "gguf" / "model.gguf", tmp_path / "renamed.bin")
    (tmp_path / "pipeline" / "model_index.json").write_text("{}")
    made.export(tmp_path / "pipeline" / "unet", small_model(), name="diffusion_pytorch_model.safetensors")
    for path, cause in {"gguf": "GGUF", "renamed.bin": "GGUF", "pipeline": "diffusers pipeline"}.items():
        outcome = weights("verify", tmp_path / path)
        assert outcome.code == 2 and cause in outcome.err
    assert "unet" in outcome.err and weights("verify", tmp_path / "pipeline" / "unet").code == 0
