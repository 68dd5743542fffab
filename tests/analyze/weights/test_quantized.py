"""Quantized models: block fp8 from transformers' quantizer, and the schemes of compressed-tensors from that library."""

import json
import shutil

import pytest
import torch

from tests.analyze.weights import made, tiny
from tests.analyze.weights.tiny import configure, drop, found, rewrite

pytestmark = pytest.mark.slow

DOWN = "model.layers.1.mlp.down_proj"
PRESETS = ["FP8", "FP8_DYNAMIC", "W8A8", "W4A16", "W4A16_ASYM", "NVFP4", "MXFP4A16"]
SCHEMES = ["block", "gptq", "awq", "nf4", *PRESETS]


def compress(folder, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = tiny.build("llama"), ct.preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights
    if args.group_size:
        args.group_size = min(args.group_size, 32)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        weight, own = module.weight.detach(), dict(module.named_parameters())
        groups = weight.reshape(*module.weight_scale.shape, -1)
        factor = generate_gparam(weight.min(), weight.max()) if "weight_global_scale" in own else None
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args, factor)
        values = {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": factor}
        for name in own.keys() - {"weight"}:
            own[name].data = values.get(name, torch.full_like(own[name], name != "input_zero_point")).to(
                own[name].dtype
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def block_fp8(name, weight):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(16, 16)))
    return Fp8Quantize(quantizer).convert({f"{name}.weight": [weight]})


def packed(values, order=range(8)):
    """Eight values of 4 bits to a word, along the last axis."""
    return (values.long().unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def int4(name, weight, method):
    """With GPTQ, the columns of a group are not neighbours."""
    groups = torch.arange(weight.shape[1]) // 16
    groups = groups[torch.randperm(len(groups))] if method == "gptq" else groups
    members = torch.stack([weight.float().T[groups == group] for group in groups.unique()])
    scales = (members.amax(1) - members.amin(1)) / 15
    zeros = (-members.amin(1) / scales).round().clamp(1, 15)
    codes = (weight.float().T / scales[groups] + zeros[groups]).round().clamp(0, 15)
    parts = {"qweight": packed(codes.T).T, "qzeros": packed(zeros - 1), "g_idx": groups.int()}
    if method == "awq":
        parts = {key: packed(t, [0, 2, 4, 6, 1, 3, 5, 7]) for key, t in (("qweight", codes), ("qzeros", zeros))}
    return {f"{name}.{leaf}": t for leaf, t in (parts | {"scales": scales.half()}).items()}


def nf4(name, weight):
    table = torch.special.ndtri(torch.linspace(0.03, 0.97, 16))
    table, blocks = table / table.max(), weight.float().view(-1, 64)
    absmax = blocks.abs().amax(1)
    codes = ((blocks / absmax[:, None]).view(-1, 1) - table).abs().argmin(1).to(torch.uint8)
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": list(weight.shape)}).encode()
    parts = {"": (codes[::2] << 4 | codes[1::2])[:, None], ".absmax": absmax, ".quant_map": table}
    parts[".quant_state.bitsandbytes__nf4"] = torch.tensor(list(state), dtype=torch.uint8)
    return {f"{name}.weight{leaf}": t for leaf, t in parts.items()}


BY_MODULE = {
    "block": (block_fp8, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}),
    "gptq": (
        lambda *args: int4(*args, "gptq"),
        {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True},
    ),
    "awq": (lambda *args: int4(*args, "awq"), {"quant_method": "awq", "bits": 4, "group_size": 16}),
    "nf4": (nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
}


def quantize(folder, scheme):
    convert, config = BY_MODULE[scheme]

    def change(held):
        for name in [name for name in held if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
            held |= convert(name.removesuffix(".weight"), held.pop(name))

    return configure(rewrite(folder, change), quantization_config=config)


@pytest.fixture
def quantized(saved, originals, tmp_path):
    def copy(scheme):
        if scheme in BY_MODULE:
            return quantize(saved(), scheme)
        if not (originals / scheme).exists():
            compress(originals / scheme, scheme)
        return shutil.copytree(originals / scheme, tmp_path / scheme, dirs_exist_ok=True)

    return copy


def scale_of(folder):
    names = [f"{DOWN}.{leaf}" for leaf in ("weight_scale_inv", "weight_scale", "scales", "weight.absmax")]
    return next(name for name in names if name in tiny.tensors(folder))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_healthy_one_is_clean_and_its_scales_are_not_large(weights, quantized, scheme):
    outcome = weights("verify", folder := quantized(scheme), "--scan-finite")
    assert (outcome.kinds, outcome.rows["quantization"], weights("scan", folder).kinds) == ([], 21, [])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_diff_sets_a_wrong_scale_apart(weights, quantized, saved, scheme):
    source, folder = saved(), quantized(scheme)
    for paths in ((source, folder), (folder, source)):
        (finding,) = weights("diff", *paths).faults
        assert (finding["kind"], finding["evidence"]["count"]) == ("quantized", 21)
    name = scale_of(folder)

    def halve(held):
        held[name] = (
            held[name] - 1 if held[name].dtype == torch.uint8 else (held[name].float() / 2).to(held[name].dtype)
        )

    wrong, rest = weights("diff", source, rewrite(folder, halve)).faults
    assert (wrong["kind"], wrong["tensor"], rest["evidence"]["count"]) == ("wrongly_quantized", f"{DOWN}.weight", 20)


def test_one_wrong_block_is_placed(weights, quantized, saved):
    folder = rewrite(quantized("block"), lambda held: held[f"{DOWN}.weight_scale_inv"][1, 2].mul_(2))
    assert weights("diff", saved(), folder).faults[0]["evidence"]["index"] == [16]


def test_quantized_experts_against_fused_ones(weights, saved, tmp_path):
    fused = made.pt(tmp_path / "w", tiny.build("mixtral").state_dict())
    (finding,) = weights("diff", fused, quantize(saved("mixtral"), "block")).faults
    assert (finding["kind"], finding["evidence"]["count"]) == ("quantized", 3 * (4 + 4 * 3))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_lost_part_and_a_scale_of_zero(weights, quantized, scheme):
    folder = quantized(scheme)
    whole, scale = tiny.tensors(folder), scale_of(folder)
    for name in [name for name in whole if name.startswith(DOWN)]:
        rewrite(folder, lambda _, name=name: {key: t for key, t in whole.items() if key != name})
        (finding,) = weights("verify", folder).faults
        assert finding["kind"].startswith("missing_") and DOWN in finding["message"]
    rewrite(folder, lambda _: whole | {scale: torch.zeros_like(whole[scale])})
    assert found(weights("scan", folder)) == [("bad_scale", scale)]


@pytest.mark.parametrize("scheme", ["block", "gptq", "awq", "FP8_DYNAMIC", "W4A16", "NVFP4", "MXFP4A16"])
def test_a_scale_of_the_wrong_shape(weights, quantized, scheme):
    name = scale_of(folder := quantized(scheme))
    assert found(weights("verify", rewrite(folder, lambda held: held | {name: held[name][1:]}))) == [
        ("bad_scale", name)
    ]


def test_one_zero_scale_is_a_fault_unless_its_block_is_zero(weights, quantized):
    folder = rewrite(quantized("block"), lambda held: held[f"{DOWN}.weight_scale_inv"][0, 0].zero_())
    assert found(weights("scan", folder)) == [("bad_scale", f"{DOWN}.weight_scale_inv")]
    assert found(weights("scan", rewrite(folder, lambda held: held[f"{DOWN}.weight"][:16, :16].zero_()))) == []


def test_an_exponent_of_255_is_nan(weights, quantized):
    folder = rewrite(quantized("MXFP4A16"), lambda held: held[f"{DOWN}.weight_scale"][3, 0].fill_(255))
    assert found(weights("verify", folder, "--scan-finite")) == [("nonfinite_weight", f"{DOWN}.weight_scale")]


def test_scales_that_the_config_calls_for(weights, quantized):
    assert weights("verify", drop(quantized("FP8"), "input_scale")).kinds == ["missing_scale"]
    assert weights("verify", drop(quantized("block"), "scale_inv")).kinds == ["missing_scale"]


def test_a_config_that_does_not_match(weights, quantized, saved):
    block, gptq = BY_MODULE["block"][1], BY_MODULE["gptq"][1]
    one_float = {f"{DOWN}.weight": tiny.tensors(saved())[f"{DOWN}.weight"]}
    mixed = rewrite(drop(quantized("block"), DOWN), lambda held: held | one_float)
    for folder in (
        configure(quantized("block"), quantization_config=...),
        configure(saved(), quantization_config=block),
        configure(quantized("awq"), quantization_config=gptq),
        configure(quantized("block"), quantization_config=block | {"modules_to_not_convert": [DOWN]}),
        mixed,
    ):
        assert weights("verify", folder).kinds == ["quantization_mismatch"]
    assert weights("verify", configure(mixed, quantization_config=block | {"ignored_layers": [DOWN]})).kinds == []


def test_an_unknown_method_is_listed_as_not_checked(weights, quantized):
    outcome = weights("verify", configure(quantized("gptq"), quantization_config={"quant_method": "hqq"}))
    assert outcome.code == 0 and "'hqq' is not known" in outcome.unchecked
