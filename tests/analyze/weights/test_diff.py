import json

import pytest
import torch

from tests.analyze.weights import made
from tests.analyze.weights.made import FLOATS, FORMATS, randn, small_model

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def patterns(outcome):
    assert outcome.code == 1
    return {finding["tensor"]: finding["evidence"]["pattern"] for finding in outcome.faults}


def evidence(outcome, *keys):
    (finding,) = outcome.faults
    return tuple(finding["evidence"][key] for key in keys)


@pytest.mark.parametrize("save_a", FORMATS)
@pytest.mark.parametrize("save_b", [made.sharded, made.pt, made.distributed])
def test_one_bit_across_formats(weights, tmp_path, save_a, save_b, small_tiles):
    tensors = small_model()
    tensors[EMBED][0, 0] = torch.nan
    a = save_a(tmp_path / "a", tensors)
    tensors[HEAD] = tensors[HEAD].T.contiguous().T  # the same values, stored by column
    same = weights("diff", a, save_b(tmp_path / "b", tensors))
    assert (same.code, same.findings, same.json["elements_compared"]) == (0, [], 616)
    before = tensors[HEAD][19, 6].item()
    tensors[HEAD].view(torch.int16)[19, 6] ^= 1
    outcome = weights("diff", a, save_b(tmp_path / "c", tensors))
    gap = abs(tensors[HEAD][19, 6].item() - before)
    assert (outcome.code, outcome.first("tensor")) == (1, (HEAD,))
    assert evidence(outcome, "differing", "index", "largest_difference", "pattern") == (1, [19, 6], gap, None)


def test_counts_over_many_tiles_and_slices(diff):
    a = randn(1500, 1500)
    b, changed = a.clone(), torch.rand(a.shape) < 0.01
    b[changed] += 1
    b[1400, 3] = 77
    expected = int((a != b).sum()), (a != b).nonzero()[0].tolist(), 77 - a[1400, 3].item(), [1400, 3]
    assert evidence(diff({"w": a}, {"w": b}), "differing", "index", "largest_difference", "largest_at") == expected


def test_bits_not_values(diff):
    nan = torch.tensor([torch.nan])
    assert evidence(diff({"w": torch.zeros(1)}, {"w": -torch.zeros(1)}), "differing", "largest_difference") == (1, 0)
    assert evidence(diff({"w": nan}, {"w": -nan}), "differing", "nonfinite") == (1, 1)
    assert evidence(diff({"w": torch.tensor([2**62])}, {"w": torch.tensor([2**62 + 1])}), "largest_difference") == (1,)
    a, b = (torch.tensor([[0, code]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for code in (0x21, 0x71))
    assert evidence(diff({"w": a}, {"w": b}), "differing", "index", "largest_difference") == (1, [0, 3], 5)


def test_tensors_on_one_side_and_other_shapes(diff):
    w = randn(3, 4)
    outcome = diff({"w": w, "a": randn(2), "e": torch.zeros(0, 2)}, {"w": w[:2], "b": randn(2), "e": torch.zeros(0, 3)})
    assert (outcome.code, outcome.json["only_in_a"], outcome.json["only_in_b"]) == (1, ["a"], ["b"])
    assert outcome.kinds == ["shape_differs", "shape_differs", "one_sided_tensor", "one_sided_tensor"]


@pytest.mark.parametrize("save", [made.pt, made.distributed])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda sd, state: {"state_dict": sd, **state},
        lambda sd, state: {"model": sd, **state},
        lambda sd, state: {"teacher_state_dict": small_model(), "student_state_dict": sd, **state},
        lambda sd, state: {"app": {"model": sd, **state}},
        lambda sd, state: {"state_dict": {f"model._orig_mod.{name}": t for name, t in sd.items()}, **state},
        lambda sd, state: {f"module.{name}": t for name, t in sd.items()} | state,
    ],
)
def test_wrappers_and_training_state(weights, tmp_path, save, wrap):
    def state():
        return {"optimizer": {"state": {"0": {"exp_avg": randn(4)}}}, "progress": {"tokens": randn(1)}, "step": randn()}

    tensors = small_model()
    wrapped = save(tmp_path / "a", wrap(tensors, state()))
    outcome = weights("diff", wrapped, made.export(tmp_path / "b", tensors))
    assert (outcome.code, outcome.json["tensors_compared"]) == (0, 6)
    tensors[HEAD][1, 1] += 1
    assert [*patterns(weights("diff", made.pt(tmp_path / "c", {"model": tensors, **state()}), wrapped))] == [HEAD]


def test_a_base_model_lacks_the_head_that_a_causal_one_has(diff):
    tensors = small_model()
    base = {name.removeprefix("model."): tensor for name, tensor in tensors.items() if name != HEAD}
    outcome = diff(tensors, base)
    assert [(f["tensor"], f["kind"]) for f in outcome.faults] == [(HEAD, "one_sided_tensor")]


@pytest.mark.parametrize("save", [made.pt, made.distributed])
def test_tied_heads(weights, tmp_path, save):
    tensors = small_model()
    untied = save(tmp_path / "untied", tensors)
    del tensors[HEAD]
    tied = save(tmp_path / "tied", tensors | {HEAD: tensors[EMBED]})
    export = made.export(tmp_path / "export", tensors, {"tie_word_embeddings": True})
    assert [weights("diff", *paths).json["tied"] for paths in ((tied, export), (export, tied))] == [[HEAD], [HEAD]]
    assert weights("diff", tied, export).code == 0
    assert [finding["tensor"] for finding in weights("diff", untied, export).faults] == [HEAD]
    headless = made.export(tmp_path / "headless", tensors, {"tie_word_embeddings": False})
    assert weights("diff", tied, headless).json["only_in_a"] == [HEAD]


@pytest.mark.parametrize(
    ("rows", "stated", "code"),
    [
        ((21, 64), (21, 21), 0),
        ((21, 64), (21, 64), 0),
        ((21, 24), (None, None), 0),
        ((21, 23), (21, 23), 1),
        ((21, 64), (64, 64), 1),
    ],
)
def test_padding_is_equal_but_lost_or_new_tokens_are_not(weights, tmp_path, rows, stated, code):
    w = randn(64, 8)
    paths = [
        made.export(tmp_path / n, {EMBED: w[:r]}, {"vocab_size": v}) for n, r, v in zip("ab", rows, stated, strict=True)
    ]
    assert [weights("diff", *paths).code, weights("diff", *reversed(paths)).code] == [code, code]


@pytest.mark.parametrize("dtype", [dtype for dtype in FLOATS if dtype != torch.float32], ids=str)
def test_a_cast_is_named_only_if_it_explains_every_value(diff, dtype):
    a = torch.randn(90, 90) * torch.logspace(-9, 1, 90)
    b = a.to(dtype)
    for sides in (({"w": a}, {"w": b}), ({"w": b}, {"w": a})):
        assert patterns(diff(*sides)) == {"w": "cast"}
    b[89, 89] = 0
    assert patterns(diff({"w": a}, {"w": b})) == {"w": None}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_patterns(diff, dtype):
    a = {
        name: randn(70, 70, dtype=dtype)
        for name in ("x", "y", "square", "scaled", "slightly", "negated", "zeroed", "tuned")
    }
    a |= {"oblong": randn(5, 9, dtype=dtype), "norm": randn(64, dtype=dtype), "fresh_norm": torch.ones(8, dtype=dtype)}
    b = {
        "x": a["y"],
        "y": a["x"],
        "square": a["square"].T,
        "oblong": a["oblong"].T,
        "scaled": a["scaled"] * 0.3,
        "slightly": a["slightly"] * 1.02,
        "negated": -a["negated"],
        "zeroed": a["zeroed"] * 0,
        "norm": a["norm"] + 1,
        "fresh_norm": a["fresh_norm"] - 1,
        "tuned": a["tuned"] + 0.01 * randn(70, 70, dtype=dtype),
    }
    outcome = diff(a, b)
    assert patterns(outcome) == {
        **dict.fromkeys(["x", "y"], "swapped"),
        **dict.fromkeys(["square", "oblong"], "transpose"),
        **dict.fromkeys(["scaled", "slightly", "negated"], "scale"),
        **dict.fromkeys(["norm", "fresh_norm"], "one_plus_w"),
        "zeroed": "zeroed",
        "tuned": None,
    }
    assert [f["evidence"]["factor"] for f in outcome.faults if f["evidence"]["factor"]] == [0.3, 1.02, -1]
    b = {name: tensor.clone() for name, tensor in b.items()}
    for tensor in b.values():
        tensor[(-1,) * tensor.ndim] = 9
    assert set(patterns(diff(a, b)).values()) == {None}


def test_a_round_trip_through_bfloat16(diff):
    w = torch.randn(50)
    assert "cast to bfloat16 and back" in diff({"w": w}, {"w": w.bfloat16().float()}).findings[0]["message"]


def test_map(diff, tmp_path):
    x, y = randn(4), randn(4)
    a, b = {"h.0.fc": x, "h.1.fc": y}, {"layers.0.mlp": x, "layers.1.mlp": y}
    rule = r"h\.(\d+)\.fc", r"layers.\1.mlp"
    (tmp_path / "map.json").write_text(json.dumps(dict([rule])))
    assert diff(a, b).code == 1
    for option in ("=".join(rule), tmp_path / "map.json"):
        assert [diff(a, b, "--map", option).code, diff(b, a, "--map", option).code] == [0, 0]
    assert [diff(a, b, "--map", option).code for option in ("nonsense", "(=x", r"a=\3")] == [2, 2, 2]
