"""A number out of range gives the right result, or an error that says where it is."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kogc
from kogc.base.errors import OutOfRange
from tests.support.accuracy import TOLERANCES, assert_close
from tests.support.engines import emulated
from tests.support.inputs import copy_case, write

GPUS = [pytest.param(name, marks=emulated) for name in ("h100", "mi300x")]

# The token chooses what is multiplied by how much: each row of `gains` is [key, value, operand, logit].
SPEC = """
    params: {vocab: 12, hidden: 64, dim: 8, what: 4, layers: 2, window: context}
    weights:
      embed: embed [vocab, hidden]
      gains: gains [vocab, what]
      wk: "wk.{layer} [dim] <- [hidden]"
      wo: "wo.{layer} [hidden] <- [dim]"
      head: head [vocab] <- [hidden]
    state:
      K: cache [window, dim]
      V: cache [window, dim]
    decode: |
      x = embed[token]
      for layer in layers:
        g = gains[token] if layer == 1 else 1.0 + 0.0 * gains[token]
        k = wk @ x
        K.append(k * g[what=0])
        V.append(k * g[what=1])
        x += (wo @ (attend(k, K, V, over=dim) * g[what=2] * g[what=2])) / g[what=2] / g[what=2]
      logits = head @ x + log(gains[token][what=3])
"""
LARGE_KEY, LARGE_VALUE, LARGE_OPERAND, HUGE_OPERAND, INFINITE_OPERAND, NAN_LOGIT, NO_LOGIT = range(5, 12)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("range"), np.random.default_rng(0)
    gains = np.ones((12, 4), np.float32)
    gains[range(5, 12), [0, 1, 2, 2, 2, 3, 3]] = 2**20, -(2**20), 2**11, 2**15, 2**70, -1, 0
    shapes = {"embed": (12, 64), "head": (12, 64), "wk.0": (8, 64), "wk.1": (8, 64), "wo.0": (64, 8), "wo.1": (64, 8)}
    tensors = {name: random.normal(0, 0.3, shape).astype(np.float16) for name, shape in shapes.items()}
    save_file(tensors | {"gains": gains}, folder / "model.safetensors")
    write(folder / "spec.yaml", SPEC)
    return folder


def load(folder, target):
    return kogc.load(folder / "spec.yaml", folder, target, context=32, emulate=target[0] in "hm", blocks=2)


@pytest.mark.parametrize("target", ["cpu", *GPUS])
def test_in_a_kernel(folder, target):
    errors = {
        LARGE_KEY: r"layer 1: attention\), a key or a value .* 65,504",
        LARGE_VALUE: r"layer 1: attention\), a key or a value .* 65,504",
        INFINITE_OPERAND: r"layer 1: wo\), a matrix's input",
        NAN_LOGIT: "a logit is NaN",
        NO_LOGIT: "every token is ruled out",
    } | ({} if target == "cpu" else {HUGE_OPERAND: r"layer 1: wo\), .* 67,000,000"})
    sound = [1, 2, LARGE_OPERAND, 3] + [HUGE_OPERAND] * (target == "cpu")
    with load(folder, "reference") as reference, load(folder, target) as engine:
        expected = reference.logits(sound)
        for token, error in errors.items():
            with pytest.raises(OutOfRange, match=error):
                engine.logits([1, 2, token, 3])
            for settings in ({}, {"temperature": 1, "top_k": 3, "top_p": 0.9}):
                with pytest.raises(kogc.KogcError, match=error):
                    list(engine.generate([1, token], 4, **settings))
            assert_close(engine.logits(sound), expected, TOLERANCES["cpu"])
        with pytest.raises(kogc.KogcError, match=r"layer 1.*a key or a value"):  # in a prompt, which gives no logits
            list(engine.generate([1, 2, 3, LARGE_KEY, 1, 2, 3], 1))


def test_in_the_reference(folder):
    with load(folder, "reference") as engine:
        assert np.isfinite(engine.logits([LARGE_KEY, LARGE_VALUE, HUGE_OPERAND])).all()
        with pytest.raises(kogc.KogcError, match=r"spec.yaml:18:.* layer 1, at position 2, a matrix's input"):
            engine.logits([1, 2, INFINITE_OPERAND])
        for token in (NAN_LOGIT, NO_LOGIT):
            with pytest.raises(kogc.KogcError, match=r"spec.yaml:19:.* a logit is NaN"):
                list(engine.generate([1, token], 4))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("model.layers.1.mlp.down_proj.weight", value) for value in (np.nan, -np.nan, np.inf, -np.inf)),
        *(("model.norm.weight", value) for value in (-np.nan, np.inf)),
    ],
)
def test_a_weight_that_is_no_number_is_named(tmp_path, dtype, name, value):
    folder = copy_case("llama", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors[name] = tensors[name].astype(dtype)
    tensors[name].flat[-1] = ml_dtypes.finfo(dtype).min
    save_file(tensors, folder / "model.safetensors")
    kogc.load(folder, target="reference").close()
    tensors[name].flat[-1] = value
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(kogc.KogcError, match=f"model.safetensors: tensor `{name}` holds NaN or infinity"):
        kogc.load(folder, target="reference")
