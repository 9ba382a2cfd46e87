"""Random specs against their twins in plain Python. KOGC_TEST_SCALE multiplies the number of seeds."""

import os

import numpy as np
import pytest

import kogc
from tests.support.engines import emulated
from tests.support.inputs import edit_tensors, write
from tests.support.twin_specs import CONTEXT, TABLE, VOCAB, formulas, program

SCALE = int(os.environ.get("KOGC_TEST_SCALE", "1"))
FULL = pytest.mark.full
# Each target, its ranks, and how many seeds it gets.
RUNS = [
    ("reference", 1, 40),
    ("cpu", 1, 2),
    pytest.param("cpu", 2, 6, marks=FULL),
    pytest.param("h100", 1, 2, marks=[emulated, FULL]),
    pytest.param("mi300x", 1, 2, marks=[emulated, FULL]),
]


@pytest.fixture
def load(tmp_path):
    edit_tensors(tmp_path, {"table": TABLE.astype(np.float32)})

    def load(text, target="reference", tp=1, context=CONTEXT):
        spec = write(tmp_path / "spec.yaml", text + "shard: [a, b]\n")
        return kogc.load(spec, None, target, tp, context, emulate=target not in ("reference", "cpu"), blocks=2)

    return load


def tokens_of(seed):
    return [VOCAB - 1, *np.random.default_rng(seed).integers(VOCAB, size=CONTEXT - 1).tolist()]


@pytest.mark.parametrize(("target", "tp", "seeds"), RUNS)
def test_arithmetic_and_indexing(load, target, tp, seeds):
    for seed in range(seeds * SCALE):
        (text, twin), tokens = formulas(seed), tokens_of(seed)
        with load(text, target, tp) as engine:
            expected = [twin(token, pos) for pos, token in enumerate(tokens)]
            np.testing.assert_allclose(engine.logits(tokens), expected, 1e-4, 1e-4, err_msg=f"seed {seed}\n{text}")


@pytest.mark.parametrize(("target", "tp", "seeds"), RUNS)
def test_scopes_loops_and_state(load, target, tp, seeds):
    for seed in range(max(seeds // 2, 1) * SCALE):
        (text, twin), tokens = program(seed), tokens_of(seed)
        with load(text, target, tp) as engine:
            np.testing.assert_allclose(engine.logits(tokens), twin(tokens), 0, 1e-4, err_msg=f"seed {seed}\n{text}")


def fails(twin, pos):
    try:
        for token in range(VOCAB):
            twin(token, pos)
    except (IndexError, ZeroDivisionError):
        return True
    return False


def test_no_position_runs_at_which_python_would_raise(load):
    outcomes = []
    for seed in range(60 * SCALE):
        (text, twin), tokens = formulas(seed, careless=True), tokens_of(seed)
        try:
            engine = load(text)
        except kogc.KogcError as error:
            assert "outside" in str(error) or "by zero" in str(error), f"seed {seed}\n{text}"
            outcomes.append("rightly refused" if any(fails(twin, pos) for pos in range(CONTEXT)) else "refused")
            continue
        with engine:
            assert not any(fails(twin, pos) for pos in range(CONTEXT)), f"seed {seed}\n{text}"
            expected = [twin(token, pos) for pos, token in enumerate(tokens)]
            np.testing.assert_allclose(engine.logits(tokens), expected, 1e-6, err_msg=f"seed {seed}\n{text}")
        outcomes.append("ran")
    # A fault in an element that a slice then drops is refused too.
    assert min(outcomes.count("ran"), outcomes.count("rightly refused")) > 4 * outcomes.count("refused")
