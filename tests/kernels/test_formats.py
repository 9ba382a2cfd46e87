"""Quantised weights: every code of every format on every target."""

import json

import ml_dtypes
import numpy as np
import pytest

import kogc
from tests.support.engines import emulated
from tests.support.inputs import write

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
