"""Quantised weights: every code of every format on every target, and the checkpoints that are refused."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest

import kogc
from kogc.checkpoint.layouts import read_headers
from kogc.compiler.model import resolve
from tests.support.engines import emulated
from tests.support.inputs import cli, edit_json, refusal, write
from tests.support.paths import CASES

ROWS, COLUMNS = 19, 160
SPEC = f"""
    params: {{a: {ROWS}, b: {ROWS}, c: {ROWS}, vocab: 3 * a, column: {COLUMNS}}}
    weights:
      small: small [a] <- [column]
      tiny: tiny [b] <- [column]
      whole: whole [c] <- [column]
    decode: |
      x = 1.0 * (index(column) == pos)
      logits = (small @ x | tiny @ x | whole @ x)[a | b | c -> vocab]
"""
NAMES = {"uint8": "U8", "int32": "I32", "float32": "F32", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}


def save(path, tensors):
    """safetensors cannot write NumPy's 8-bit floats."""
    header, end = {}, 0
    for name, array in tensors.items():
        header[name] = {
            "dtype": NAMES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [end, end + array.nbytes],
        }
        end += array.nbytes
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(array.tobytes() for array in tensors.values()))


def every_code():
    """Stored tensors, and their values [row, column] by the formats' definitions."""
    random, place = np.random.default_rng(0), np.add.outer(np.arange(ROWS) * 37, np.arange(COLUMNS))
    bytes_, nibbles = np.where(place % 128 == 127, 0, place % 256), (place + place // 16) % 16
    exponent, mantissa = bytes_ >> 3 & 15, bytes_ & 7
    e4m3 = np.where(exponent, (8 + mantissa) * 2.0**exponent / 1024, mantissa / 512) * np.where(bytes_ & 128, -1, 1)
    e2m1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * np.where(nibbles & 8, -1, 1)
    blocks, exponents = np.array([[0.37, 3e-4]], np.float32), random.integers(30, 225, (ROWS, COLUMNS // 32))
    groups = random.normal(size=exponents.shape).astype(ml_dtypes.bfloat16)
    packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).astype(np.uint8)
    assert len(np.unique(bytes_)) == 254
    tensors = {
        "small.weight": bytes_.astype(np.uint8).view(ml_dtypes.float8_e4m3fn),
        "small.weight_scale_inv": blocks,
        "tiny_blocks": packed.reshape(ROWS, -1, 16),
        "tiny_scales": exponents.astype(np.uint8),
        "whole.weight_packed": packed.view("<i4"),
        "whole.weight_scale": groups,
    }
    scales = (
        blocks.repeat(128, 1)[:, :COLUMNS],
        2.0 ** (exponents - 127).repeat(32, 1),
        groups.astype(float).repeat(32, 1),
    )
    return tensors, np.vstack([e4m3 * scales[0], e2m1 * scales[1], (nibbles - 8) * scales[2]])


def columns_of(folder, tensors, target, count=COLUMNS):
    save(folder / "model.safetensors", tensors)
    options = {"emulate": target not in ("reference", "cpu"), "blocks": 1, "context": COLUMNS}
    with kogc.load(write(folder / "spec.yaml", SPEC), folder, target, **options) as engine:
        return engine.logits([0] * count).T


TARGETS = ["reference", "cpu", pytest.param("h200", marks=emulated), pytest.param("mi300x", marks=emulated)]


@pytest.mark.parametrize("target", TARGETS)
def test_every_code_decodes_right(target, tmp_path):
    tensors, expected = every_code()
    np.testing.assert_allclose(columns_of(tmp_path, tensors, target), expected, rtol=1e-6)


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
        columns_of(tmp_path, tensors, "cpu", 1)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("small.weight_scale_inv", lambda x: x[:, :1], "F8_E4M3 [19, 160] WITH SCALES [1, 1], an unknown format"),
        ("small.weight_scale_inv", None, "F8_E4M3, an unknown format"),
        ("tiny_scales", lambda x: x[1:], "WITH SCALES [18, 5]"),
        ("tiny_scales", None, "missing tensor `tiny.weight`"),
        ("whole.weight_scale", lambda x: x.astype(np.float32), "I32 WITH F32 SCALES"),
        ("whole.weight_zero_point", lambda _: np.zeros(2, np.int32), "unused tensor `whole.weight_zero_point`"),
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
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "unknown quantisation 'NVFP4'"),
        ({"quant_method": "fp8"}, "unknown quantisation; kogc reads"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "unknown quantisation; kogc reads"),
        (
            {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": 3},
            "unknown quantisation",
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
