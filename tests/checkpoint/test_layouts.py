"""Quantised safetensors checkpoints: each tool's layouts and configs, and those that are refused."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest

import kogc
from kogc.checkpoint.layouts import read_headers
from kogc.compiler.model import resolve
from tests.kernels.test_formats import SPEC, columns_of, every_code, save
from tests.support.inputs import cli, edit_json, refusal, write
from tests.support.paths import CASES


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("small.weight", 0x7F),
        ("small.weight", 0xFF),
        ("small.weight_scale_inv", 0x7F800000),
        ("tiny_scales", 0xFF),
        ("whole.weight_scale", 0xFFC0),
    ],
)
def test_a_code_or_scale_that_is_no_number_is_refused(tmp_path, name, bits):
    tensors, _ = every_code()
    tensors[name].view(f"u{tensors[name].itemsize}")[-1, -1] = bits
    with pytest.raises(kogc.KogcError, match=f"`{name[:4]}.*` holds NaN or infinity"):
        columns_of(tmp_path, tensors, "reference", 1)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("small.weight_scale_inv", lambda x: x[:, :1], "its scales of [1, 1] do not fit"),
        ("small.weight_scale_inv", None, "F8_E4M3, an unknown format"),
        ("tiny_scales", lambda x: x[1:], "its scales of [18, 5] do not fit"),
        ("tiny_scales", None, "missing tensor `tiny.weight`"),
        ("whole.weight_scale", lambda x: x.astype(np.int32), "I32 with I32 scales"),
        ("whole.weight_zero_point", lambda _: np.ones(2, np.int32), "is not all zeros"),
    ],
)
def test_codes_without_the_right_scales_are_refused(name, change, cause, tmp_path):
    tensors, _ = every_code()
    stored = tensors.pop(name, None)
    save(tmp_path / "model.safetensors", tensors | ({name: change(stored)} if change else {}))
    assert cause in refusal(write(tmp_path / "spec.yaml", SPEC), checkpoint=tmp_path)


@pytest.mark.parametrize("case", ["gpt_oss", "qwen3_moe", "deepseek_v3", "kimi"])
def test_a_config_alone_gives_the_formats_of_the_headers(case):
    model = resolve(CASES / case)
    assert model.weight_formats({}) == model.weight_formats(model.open_weights().formats())
    assert len(set(model.weight_formats({}))) == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's 'W4A8_AWQ'"),
        ({"quant_method": "fp8", "weight_block_size": [48, 48]}, "FP8 with groups of 48 columns"),
        (
            {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": 3},
            "a value of the wrong kind",
        ),
        ({"quant_method": "mxfp4", "ignore": "lm_head"}, "must hold text"),
        ({"quant_method": "mxfp4", "ignore": ["re:(a*)*b"]}, "bad pattern"),
        ({"quant_method": "mxfp4", "ignore": ["re:("]}, "bad pattern"),
    ],
)
def test_an_unknown_quantisation_is_refused(settings, cause, tmp_path):
    shutil.copy(CASES / "qwen3_moe" / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    message = refusal(tmp_path / "config.json", checkpoint="random")
    assert message.startswith(str(tmp_path / "config.json")) and cause in message


def test_a_skip_list_names_modules_and_not_their_neighbours(tmp_path):
    shutil.copy(CASES / "qwen3_moe" / "config.json", tmp_path)
    skipped = ["model.layers.0.mlp.gate", "model.layers.*.self_attn", "down_proj"]
    edit_json(
        tmp_path / "config.json",
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": skipped},
    )
    weights = resolve(tmp_path / "config.json").graph.weights
    assert {weight.name for weight in weights if weight.format} == {"gate", "up", "e_gate", "e_up"}


def test_a_compile_folder_refuses_weights_that_it_would_round(tmp_path):
    shutil.copy(CASES / "kimi" / "config.json", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["text_config"]["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (
        cli("compile", tmp_path / "config.json", "--target", "cpu", "--blocks", 1, "-o", tmp_path / "out").exit_code
        == 0
    )
    shutil.copy(CASES / "kimi" / "model.safetensors", tmp_path)
    with pytest.raises(kogc.KogcError, match=r"experts\.\d.* is int4, and would lose precision as bf16"):
        kogc.load(tmp_path / "out", tmp_path)


def test_a_missing_expert_is_named(tmp_path):
    shutil.copytree(CASES / "deepseek_v2", tmp_path, dirs_exist_ok=True)
    headers, _ = read_headers(tmp_path)
    del headers[lost := "model.layers.1.mlp.experts.7.up_proj.weight"]
    tensors = {name: each.read().view(ml_dtypes.bfloat16).reshape(each.shape) for name, each in headers.items()}
    save(tmp_path / "model.safetensors", tensors)
    assert f"missing tensor `{lost}`" in refusal(tmp_path)
