import json
import pickle

import pytest
import torch

from tests.analyze.weights import made
from tests.analyze.weights.made import FLOATS, FORMATS, randn, small_model

SECOND = "model-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return made.sharded(tmp_path / "export", small_model())


def faults(outcome, *keys):
    assert outcome.code == 1 and not outcome.json["healthy"]
    assert outcome.json["problems"] == [finding["message"] for finding in outcome.faults]
    return [tuple(finding[key] for key in ("kind", *keys)) for finding in outcome.faults]


def test_a_healthy_export_and_its_json(weights, folder):
    expected = {
        "verdict": "clean",
        "healthy": True,
        "problems": [],
        "shards": 3,
        "tensors": 6,
        "tensor_elements": 616,
        "dtype_tensor_counts": {"bfloat16": 6},
        "finite_scanned_elements": 0,
        "terminal_metrics": None,
    }
    plain = weights("verify", folder)
    assert plain.code == 0 and plain.json.items() >= expected.items() and "--scan-finite" in plain.unchecked
    assert weights("verify", folder, "--scan-finite").json["finite_scanned_elements"] == 616


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(
    ("harm", "kind"),
    [
        (lambda path: path.unlink(), "missing_shard"),
        (lambda path: path.write_bytes(b""), "empty_shard"),
        (lambda path: made.cut_short(path, 1), "truncated_shard"),
        (lambda path: path.write_bytes(path.read_bytes()[:30]), "truncated_shard"),
        (lambda path: path.write_bytes(bytes(500)), "corrupt_shard"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\n"), "corrupt_shard"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "corrupt_shard"),
    ],
)
def test_a_damaged_shard_is_one_fault_in_every_command(weights, folder, tmp_path, harm, kind, indexed):
    torch.manual_seed(0)
    good = made.safetensors(tmp_path / "good", small_model())
    harm(folder / SECOND)
    if not indexed:
        (folder / INDEX).unlink()
    assert faults(weights("verify", folder, "--scan-finite"), "file") == [(kind, SECOND)]
    for outcome in (weights("scan", folder), weights("diff", good, folder)):
        assert (outcome.code, outcome.kinds) == (1, [kind])


def test_the_index_against_the_headers(weights, folder):
    index = json.loads((folder / INDEX).read_text())
    del index["weight_map"]["lm_head.weight"]
    index["weight_map"] |= {"ghost": SECOND, "model.embed_tokens.weight": SECOND}
    (folder / INDEX).write_text(json.dumps(index))
    assert sorted(faults(weights("verify", folder), "tensor")) == [
        ("extra_tensor", "lm_head.weight"),
        ("missing_tensor", "ghost"),
        ("missing_tensor", "model.embed_tokens.weight"),
    ]


def test_a_tensor_in_two_shards(weights, folder):
    (folder / INDEX).unlink()
    made.safetensors(folder / SECOND, {"lm_head.weight": randn(21, 8)})
    assert faults(weights("verify", folder), "tensor") == [("duplicate_tensor", "lm_head.weight")]


def test_the_config_and_required_files(weights, folder):
    (folder / "STABLE").touch()
    assert weights("verify", folder, "--require-file", "STABLE").code == 0
    (folder / "config.json").write_text('{"vocab_size": ')
    assert faults(weights("verify", folder), "file") == [("bad_config", "config.json")]
    (folder / "config.json").unlink()
    outcome = weights("verify", folder, "--require-file", "STABLE", "--require-file", "DONE")
    assert faults(outcome, "file") == [("missing_file", "config.json"), ("missing_file", "DONE")]
    assert weights("verify", folder / SECOND).code == 0


def test_a_save_that_died_before_its_weights(weights, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert faults(weights("verify", tmp_path), "file") == [("missing_shard", "model.safetensors")]


@pytest.mark.parametrize("tied", [True, False])
def test_only_a_tied_model_may_lack_its_head(weights, tmp_path, tied):
    tensors = {name: tensor for name, tensor in small_model().items() if name != "lm_head.weight"}
    folder = made.export(tmp_path / "w", tensors, {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": tied})
    assert [finding["tensor"] for finding in weights("verify", folder).faults] == ([] if tied else ["lm_head.weight"])


@pytest.mark.parametrize("save", [made.pt, made.legacy])
def test_a_truncated_torch_file(weights, tmp_path, save):
    made.cut_short(path := save(tmp_path / "w", small_model()), 200)
    assert faults(weights("verify", path), "file") == [("truncated_shard", "w.pt")]


@pytest.mark.parametrize(
    ("file", "harm", "kind"),
    [
        ("__0_1.distcp", lambda path: path.unlink(), "missing_shard"),
        ("__0_1.distcp", lambda path: made.cut_short(path, 5), "truncated_shard"),
        ("__0_1.distcp", lambda path: path.write_bytes(bytes(path.stat().st_size)), "corrupt_shard"),
        (".metadata", lambda path: path.unlink(), "missing_shard"),
        (".metadata", lambda path: made.cut_short(path, 5), "truncated_shard"),
    ],
)
def test_a_damaged_distributed_checkpoint(weights, tmp_path, file, harm, kind):
    folder = made.distributed(tmp_path / "w", small_model())
    assert weights("verify", folder).code == 0
    harm(folder / file)
    assert set(faults(weights("verify", folder), "file")) == {(kind, file)}


def test_chunks_must_cover_their_tensor_once(weights, tmp_path):
    folder = made.distributed(tmp_path / "w", {"gap": randn(9), "overlap": randn(9)})
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.state_dict_metadata["gap"].chunks.pop()
    first, second = metadata.state_dict_metadata["overlap"].chunks
    first.sizes, second.sizes = torch.Size([4]), torch.Size([5])
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert faults(weights("verify", folder), "tensor") == [
        ("incomplete_tensor", "gap"),
        ("incomplete_tensor", "overlap"),
    ]


@pytest.mark.parametrize("save", FORMATS)
def test_values_are_read_only_on_request_and_then_all_of_them(weights, tmp_path, save, small_tiles):
    tensors = small_model()
    tensors["lm_head.weight"][20, 7], tensors["lm_head.weight"][15, 1] = torch.nan, -torch.inf
    path = save(tmp_path / "w", tensors)
    assert weights("verify", path).code == 0
    found = faults(weights("verify", path, "--scan-finite"), "tensor", "evidence")
    assert found == [("nonfinite_weight", "lm_head.weight", {"nan": 1, "inf": 1, "index": [15, 1]})]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e8m0fnu], ids=str)
def test_the_bit_test_agrees_with_torch(weights, tmp_path, dtype):
    """Each code alone in a tensor: all of them for a byte, and otherwise those around the edges."""
    bits = 8 * dtype.itemsize
    codes = torch.arange(256).to(torch.uint8)
    if bits > 8:
        whole = getattr(torch, f"int{bits}")
        edges = torch.tensor([torch.inf, -torch.inf, 0.0, -0.0], dtype=dtype).view(whole)
        codes = torch.cat([edges - 1, edges, edges + 1])
    values = codes.view(dtype)
    path = made.safetensors(tmp_path / "w", {str(number): value[None] for number, value in enumerate(values)})
    found = {int(finding["tensor"]) for finding in weights("verify", path, "--scan-finite").faults}
    assert found == set((~values.double().isfinite()).nonzero().flatten().tolist())


@pytest.mark.parametrize("command", ["", "verify", "scan", "diff"])
def test_help_has_an_example(cli, command):
    assert f"Example: tapreport weights {command}" in cli("weights", *command.split(), "--help").out
