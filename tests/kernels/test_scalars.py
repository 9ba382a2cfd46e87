"""Each elementwise built-in's C++ against its NumPy, far more closely than a model's logits could show."""

import numpy as np
import pytest

import kogc
from kogc.frontend.operations import _ELEMENTWISE
from kogc.ir.scalars import SCALARS
from tests.support.engines import emulated
from tests.support.inputs import write

X = (np.arange(128) - 63.5) / 8


@pytest.mark.parametrize("target", ["cpu", pytest.param("h100", marks=[emulated, pytest.mark.full])])
def test_every_function_is_accurate(target, tmp_path):
    with np.errstate(invalid="ignore"):
        signed = {name: np.isfinite(SCALARS[name].apply(X)).all() for name in _ELEMENTWISE}
    calls = (f"{name}({'x' if signed[name] else 'abs(x)'}) if pos == {i} else " for i, name in enumerate(_ELEMENTWISE))
    spec = f"""
        params: {{vocab: {len(X)}}}
        weights: {{embed: "embed [vocab', vocab]"}}
        decode: |
          x = 0 * embed[vocab'=token] + (index(vocab) - 63.5) / 8
          logits = {"".join(calls)}x
    """
    with kogc.load(write(tmp_path / "spec.yaml", spec), "random", target, emulate=target != "cpu", blocks=1) as engine:
        rows = engine.logits([0] * len(_ELEMENTWISE))
    for name, row in zip(_ELEMENTWISE, rows, strict=True):
        expected = SCALARS[name].apply(X if signed[name] else abs(X))
        np.testing.assert_allclose(row, expected, rtol=2e-6, atol=5e-7, err_msg=name)
