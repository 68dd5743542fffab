"""Dead weights and checksums, which `verify --scan-finite` and `scan` both find."""

import hashlib

import pytest
import torch

from tests.analyze.weights import made, tiny
from tests.analyze.weights.made import FORMATS, randn, small_model
from tests.analyze.weights.tiny import found, rewrite

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(params=[["verify", "--scan-finite"], ["scan"]], ids=["verify", "scan"])
def check(request, weights):
    return lambda path: weights(*request.param, path)


@pytest.mark.parametrize("save", FORMATS)
def test_a_matrix_is_dead_only_if_every_value_is_zero(check, tmp_path, save):
    tensors = small_model() | {UP: -torch.zeros(40, 30, dtype=torch.bfloat16)}
    assert found(check(save(tmp_path / "dead", tensors))) == [("zero_weight", UP)]
    tensors[UP][39, 29] = 1e-9
    assert found(check(save(tmp_path / "alive", tensors))) == []


def test_zeros_that_healthy_models_have(check, tmp_path):
    names = ["mlp.up_proj.bias", "input_layernorm.weight"]
    tensors = {f"model.layers.{layer}.{name}": torch.zeros(8) for layer in range(2) for name in names}
    tensors |= {"cls_token": torch.zeros(1, 1, 8), "embeddings.token_type_embeddings.weight": torch.zeros(2, 8)}
    tensors |= {"mlp.shared_experts.up_proj.weight": torch.zeros(0, 8), "optimizer.exp_avg.w.weight": torch.zeros(4, 4)}
    assert found(check(made.pt(tmp_path / "w", tensors))) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.layers.1.input_layernorm.weight", "model.norm.weight"])
def test_a_norm_of_zeros_among_others_that_are_not(check, saved, name):
    assert found(check(rewrite(saved(), lambda held: held[name].zero_()))) == [("zero_weight", name)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"), [("gpt_oss", "mlp.experts.down_proj"), ("granitemoe", "block_sparse_moe.input_linear.weight")]
)
def test_dead_experts_in_a_fused_tensor(check, saved, family, name):
    name = f"model.layers.1.{name}"
    (finding,) = check(rewrite(saved(family), lambda held: held[name][2:].zero_())).faults
    assert (finding["tensor"], finding["evidence"]["indices"]) == (name, [[2], [3]])


def test_a_dead_layer_in_megatrons_stack(check, tmp_path):
    stack = randn(3, 6, 4)
    stack[1] = 0
    (finding,) = check(made.distributed(tmp_path / "w", {"decoder.layers.mlp.linear_fc1.weight": stack})).faults
    assert finding["evidence"]["indices"] == [[1]]


def test_weights_that_were_not_gathered(check, weights, tmp_path):
    folder = made.export(tmp_path / "w", small_model() | {UP: torch.zeros(0)})
    assert found(check(folder)) == found(weights("verify", folder)) == [("empty_weight", UP)]


def overwrite(path, tensor):
    """With other finite values."""
    data, old = path.read_bytes(), tensor.view(torch.uint8).numpy().tobytes()
    path.write_bytes(data.replace(old, old[2:] + old[:2]))


@pytest.mark.parametrize("save", [made.pt, lambda path, t: made.distributed(path, t, lambda s: [[(0, n) for n in s]])])
def test_a_zips_crc(check, tmp_path, save):
    path = save(tmp_path / "w", tensors := small_model())
    assert check(path).rows["checksums"] == 6
    for file in path.glob("*.distcp") if path.is_dir() else [path]:
        overwrite(file, tensors[UP])
    assert found(check(path)) == [("bad_checksum", UP)]


def test_a_zip_that_was_saved_without_crcs(check, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        outcome = check(made.pt(tmp_path / "w", small_model()))
    finally:
        torch.serialization.set_crc32_options(True)
    assert outcome.code == 0 and "checksums" in outcome.unchecked


def test_a_scan_that_fails_a_checksum_fails_again(weights, tmp_path):
    overwrite(path := made.pt(tmp_path / "w", tensors := small_model()), tensors[UP])
    assert [weights("scan", path, "--csv", tmp_path / "scan.csv").code for _ in range(2)] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("is_lfs", [True, False])
def test_the_hubs_cache(check, weights, saved, tmp_path, monkeypatch, is_lfs):
    from huggingface_hub import try_to_load_from_cache

    root, commit = tmp_path / "hub" / "models--acme--tiny", "c0ffee" + "0" * 34
    for folder in (snapshot := root / "snapshots" / commit, root / "blobs", root / "refs"):
        folder.mkdir(parents=True)
    (root / "refs" / "main").write_text(commit)
    for file in list(saved().iterdir()):
        data = file.read_bytes()
        name = (hashlib.sha256(data) if is_lfs else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()
        file.rename(root / "blobs" / name)
        (snapshot / file.name).symlink_to(f"../../blobs/{name}")
    assert try_to_load_from_cache("acme/tiny", "config.json", root.parent) == str(snapshot / "config.json")
    monkeypatch.setenv("HF_HUB_CACHE", str(root.parent))
    for path in ("acme/tiny", "acme/tiny@c0ffee", root, root.parent, snapshot):
        outcome = check(path)
        assert (outcome.code, outcome.json["path"], outcome.rows["checksums"]) == (0, str(snapshot), 1)
    assert "hf download acme/other" in check("acme/other").err and "no snapshot for v2" in check("acme/tiny@v2").err
    overwrite(snapshot / "model.safetensors", tiny.tensors(snapshot)[UP])
    assert check("acme/tiny").first("kind", "file") == ("bad_checksum", "model.safetensors")
