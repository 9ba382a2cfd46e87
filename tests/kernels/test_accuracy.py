"""The CPU kernel's results where the matrix does not reach."""

import shutil
import sys

import numpy as np

import kogc
from tests.support.accuracy import TOLERANCES, assert_close, golden
from tests.support.paths import CASES


def test_with_no_system_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("KOGC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert shutil.which("c++") is None
    tokens, expected = golden(CASES / "qwen2")
    with kogc.load(CASES / "qwen2", blocks=2) as engine:
        assert_close(engine.logits(tokens), expected, TOLERANCES["cpu"])
    assert "torch" not in sys.modules


def test_angles_stay_accurate_far_along(tmp_path):
    (spec := tmp_path / "angles.yaml").write_text(
        "config: {rope_theta: 500000}\n"
        "params: {vocab: 64}\n"
        "decode: logits = rope(1 + index(vocab) * 0, vocab, at=pos * 1000 + 100001)\n"
    )
    angles = (np.arange(20) * 1000 + 100001)[:, None] * 500000.0 ** (-np.arange(32) / 32)
    expected = np.hstack([np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles)])
    with kogc.load(spec, checkpoint="random", blocks=2) as engine:
        np.testing.assert_allclose(engine.logits([0] * 20), expected, atol=2e-6)
