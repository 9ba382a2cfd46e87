"""Capped scores, chunked windows, hashed n-grams and wide heads, against NumPy."""

import numpy as np
import pytest

import kogc
from tests.support.accuracy import assert_close, assert_close_after_chunks, assert_same_bits_at_any_width
from tests.support.drafting import assert_drafts_change_nothing
from tests.support.engines import chunked, emulated
from tests.support.inputs import edit_tensors, write

FULL = [emulated, pytest.mark.full]
GRIDS = [
    ("reference", 1), ("cpu", 2), pytest.param("h200", 1, marks=emulated),
    pytest.param("cpu", 1, marks=pytest.mark.full), pytest.param("h200", 2, marks=FULL),
    pytest.param("mi300x", 1, marks=FULL), pytest.param("mi300x", 2, marks=FULL),
]  # fmt: skip
VOCAB, ROWS, DIM, WINDOW, CAP = 24, 31, 16, 11, 1.5
FACTORS = [2**57 + 12345, 6364136223846793, 97]
SPEC = f"""
checkpoint: .
params: {{vocab: {VOCAB}, row: {ROWS}, head: 2, dim: {DIM}, window: {WINDOW}, back: 3}}
shard: [head, vocab]
weights:
  table: table [row, head, dim]
  out: out [vocab] <- [head, dim]
state:
  Tokens: ring(5) [back] of vocab
  K, V: cache [window, head, dim]
decode: |
  Tokens.append(token)
  terms = Tokens * {FACTORS}[index(back)]
  x = table[row=xor(xor(terms[back=0], terms[back=1]), terms[back=2]) % row]
  for layer in 2:
    K.append(x)
    V.append(tanh(x))
    x += attend(x, K, V, over=dim, scale=1, cap={CAP} if layer else null, chunked=layer == 0)
  logits = out @ x
"""
RNG = np.random.default_rng(0)
TABLE, OUT = RNG.normal(size=(ROWS, 2, DIM)), RNG.normal(size=(VOCAB, 2 * DIM))
TOKENS = RNG.integers(VOCAB, size=40).tolist()


def expected():
    padded, at = [5, 5, *TOKENS], np.arange(len(TOKENS))
    x = TABLE[[(padded[t] * FACTORS[0] ^ padded[t + 1] * FACTORS[1] ^ padded[t + 2] * FACTORS[2]) % ROWS for t in at]]
    for layer in range(2):
        scores = np.einsum("thd,shd->hts", x, x)
        near = at[:, None] - at < WINDOW if layer else at[:, None] // WINDOW == at // WINDOW
        weights = np.exp(CAP * np.tanh(scores / CAP) if layer else scores) * (near & (at <= at[:, None]))
        x = x + np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), np.tanh(x))
    return x.reshape(len(at), -1) @ OUT.T


@pytest.mark.parametrize(("target", "tp"), GRIDS)
def test_against_numpy(target, tp, tmp_path):
    edit_tensors(tmp_path, {"table": TABLE.astype(np.float32), "out": OUT.astype(np.float32)})
    spec, options = write(tmp_path / "spec.yaml", SPEC), {"blocks": 2, "context": 64, "prompts": "fast"}
    if target == "reference":
        with kogc.load(spec, target=target) as engine:
            return assert_close(engine.logits(TOKENS), expected(), 1e-5)
    with kogc.load(spec, target=target, tp=tp, emulate=target != "cpu", **options) as engine, chunked(0):
        assert_close(assert_same_bits_at_any_width(engine, TOKENS), expected(), 0.002)
        assert_close_after_chunks(engine, TOKENS, expected(), 0.002)
        assert_drafts_change_nothing(engine, TOKENS[:18], 3)


WIDE_HEAD = """
params: {vocab: 16, hidden: 32, head: 2, latent: 512, rot: 128, window: context}
weights:
  embed: embed [vocab, hidden]
  wq: q [head, latent] <- [hidden]
  wp: p [head, rot] <- [hidden]
  wc: c [latent] <- [hidden]
  wr: r [rot] <- [hidden]
  out: out [vocab] <- [head, latent]
state:
  C: cache [window, latent]
  R: cache [window, rot]
decode: |
  x = embed[token]
  C.append(wc @ x); R.append(wr @ x)
  logits = out @ attend((wq @ x) | (wp @ x), C | R, C, over=latent | rot)
"""


@emulated
@pytest.mark.parametrize("target", ["h200", pytest.param("mi300x", marks=pytest.mark.full)])
def test_several_warps_share_a_wide_head_in_a_prompt(target, tmp_path):
    """On NVIDIA, four warps have a part each, and add up the scores of 64 rows in a loop."""
    spec, tokens = write(tmp_path / "spec.yaml", WIDE_HEAD), np.random.default_rng(0).integers(16, size=105).tolist()
    with kogc.load(spec, "random", "reference", context=128) as reference:
        logits = reference.logits(tokens)
    with kogc.load(spec, "random", target, context=128, emulate=True, blocks=2, prompts="fast") as engine:
        assert_close_after_chunks(engine, tokens, logits, 0.002)
