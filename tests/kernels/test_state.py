"""Arrays, rings, pooled and picked rows, and residuals of several streams: what they mean, and what they cost."""

import re

import numpy as np
import pytest

import kogc
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.instructions import Compute, LoadState, Store, Sync
from kogc.spec.spec import shipped_specs
from tests.support.engines import changed_target, emulated, schedule_of

TARGETS = ["reference", "cpu", pytest.param("h200", marks=emulated), pytest.param("mi300x", marks=emulated)]
GPUS = ("h200", "mi300x")


def logits_of(folder, text, tokens, target, context=64, **tuning):
    (spec := folder / "spec.yaml").write_text(text)
    chip = changed_target(folder, target, **tuning) if tuning and target != "reference" else target
    with kogc.load(spec, "random", chip, context=context, emulate=target in GPUS, blocks=3) as engine:
        found = engine.logits(tokens)
        engine.logits(tokens[:0:-1][:5])
        assert np.array_equal(engine.logits(tokens[:7]), found[:7])  # nothing is left over from another sequence
        return found


@pytest.mark.parametrize("target", TARGETS)
def test_a_ring_keeps_its_newest_rows_oldest_first_and_each_call_has_its_own_array(target, tmp_path):
    text = """
params: {vocab: 6, tap: 3, two: 2}
state: {Past: "ring(-7) [tap, two]", Total: "array(100) [two]"}
define: |
  def running(x):
    Total += x
    return Total
decode: |
  Past.append(running(token * (1 + index(two))) + running(repeat(1, two)))
  logits = Past[(tap, two) -> vocab]
"""
    tokens = [3, 1, 4, 1, 5, 0, 2, 2]
    rows = [[-7, -7]] * 2 + [[201 + t + n * sum(tokens[: t + 1]) for n in (1, 2)] for t in range(len(tokens))]
    expected = [np.ravel(rows[t : t + 3]) for t in range(len(tokens))]
    assert np.array_equal(logits_of(tmp_path, text, tokens, target), expected)


@pytest.mark.parametrize("target", TARGETS)
def test_attention_takes_the_best_rows_and_the_oldest_win_ties(target, tmp_path):
    """Each row's value marks its own place, so the logits show which were taken. Most scores are polled twice."""
    text = """
params: {vocab: 48, entry: 48, one: 1, head: 2}
state: {"Keys, Index": "cache [entry, one]", Values: "cache [entry, vocab]"}
decode: |
  Keys.append(repeat(0, one), every=2)
  Values.append(index(vocab) == pos // 2, every=2)
  Index.append(repeat(token, one), every=2)
  best = top_rows(sum(relu(dot(Index, repeat(index(head) - pos % 3 + 1, one), one)), head), 5)
  logits = attend(repeat(0, one), Keys[best], Values[best], over=one)
"""
    tokens = np.random.default_rng(0).integers(6, size=96 if target not in GPUS else 40).tolist()
    expected = np.zeros((len(tokens), 48))
    for t in range(len(tokens)):
        scores = [token * (t % 3 < 2) for token in tokens[1 : t + 1 : 2]]
        best = sorted(range(len(scores)), key=lambda row: -scores[row])[:5]
        expected[t, best] = 1 / max(len(best), 1)
    tuning = {"poll_words": 8} | ({"attention_chunk": 4} if target in GPUS else {})
    np.testing.assert_allclose(logits_of(tmp_path, text, tokens, target, 96, **tuning), expected, atol=1e-5)


@pytest.mark.parametrize("target", ["cpu", pytest.param("mi300x", marks=[emulated, pytest.mark.full])])
def test_a_precise_cache_keeps_what_16_bits_would_lose(target, tmp_path):
    text = """
params: {vocab: 4}
state: {"K, V": "cache [context, vocab] precise"}
decode: |
  K.append(repeat(1000 + token / 8, vocab))
  V.append(4000 + token / 4 + index(vocab))
  logits = attend(repeat(0.25, vocab), K, V, over=vocab, scale=1) - 4000
"""
    tokens = [1, 2, 3, 0, 1, 3, 3]
    expected = logits_of(tmp_path, text, tokens, "reference")
    np.testing.assert_allclose(logits_of(tmp_path, text, tokens, target), expected, atol=0.002)
    assert abs(logits_of(tmp_path, text.replace(" precise", ""), tokens, target) - expected).max() > 0.1


def cut(folder, model, params, target):
    (spec := folder / "cut.yaml").write_text(f"extends: {model}\nparams: {{{params}}}\n")
    return schedule_of(spec, target)


@pytest.mark.parametrize("target", GPUS)
def test_the_recurrent_state_is_crossed_once_and_the_convolution_costs_no_hand_off(target, tmp_path):
    one, two = (cut(tmp_path, "qwen3-coder-next", f"layers: {count}", target) for count in (1, 2))
    instructions = [
        (phase, instruction)
        for phase in one.decode.phases
        for instruction in phase.instructions
        if isinstance(instruction, LoadState | Store)
    ]
    (phase, load_state), (_, store) = [(p, each) for p, each in instructions if one.graph.name(each.node) == "S"]
    assert (type(load_state), type(store)) == (LoadState, Store)
    assert all(each is phase for each, _ in instructions)
    # The rank's four heads; tasks' copies are equal in size, so some have a spare column.
    assert 1 <= len(phase.partition.tasks) * phase.locals[load_state.node].bytes / (4 * 4 * 128 * 128) < 1.1
    assert load_state.node not in one.channels
    assert two.handoffs - one.handoffs == 8  # two for each all-reduce; the delta rule's two, the router, the experts


@pytest.mark.parametrize("target", GPUS)
def test_streams_are_never_polled_whole_and_their_normalisations_take_no_barrier(target, tmp_path):
    few, many = (cut(tmp_path, "deepseek-v4-pro", f"layers: 3, hc_sinkhorn_iters: {n}", target) for n in (2, 20))
    chains = [
        s.node
        for p in many.decode.phases
        for s in p.instructions
        if isinstance(s, Compute) and isinstance(s.node.op, ops.Chain)
    ]
    assert [sum(bool(term.over) for term in chain.op.formula) for chain in chains] == [2 + 39] * 6
    assert (
        len({sum(isinstance(s, Sync) for p in each.decode.phases for s in p.instructions) for each in (few, many)}) == 1
    )
    held = (local.axes for phase in many.decode.phases for node, local in phase.locals.items() if node in many.channels)
    assert max(map(size_of, held)) <= 8192


@pytest.mark.parametrize(("family", "lines"), [("llama", 60), ("deepseek", 100), ("deepseek-v4", 250)])
def test_a_family_is_a_short_spec(family, lines):
    """Without its MTP head, which is a model of its own, and GGUF's second set of names."""
    text = shipped_specs()[family].read_text().partition("\nmtp:")[0]
    assert len(re.sub(r"\ngguf:(\n .*)+", "", text).splitlines()) <= lines


SPEC = """
params: {vocab: 4, rows: 3, head: 2}
weights:
  W: w [vocab'] <- [vocab]
  T: t [vocab, head] of rows
state:
  S: array(0) [vocab]
  P: ring(0) [rows, vocab]
  K, V: cache [context, vocab]
  Short: cache [rows, vocab]
decode: |
  x = token + index(vocab) / 2
"""


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("logits = x + S", "`S` is never written"),
        ("S = sum(x, vocab)", r"`S` is \[vocab\], but this value has \[\]"),
        ("S += x; logits = (W @ x)[vocab' -> vocab]", "this write is lost"),
        ("logits = index(vocab)", "only a constant"),
        ("S.append(x)", "cannot append to the array `S`"),
        ("P = x", "cannot assign to the ring `P`"),
        ("P.append(x, every=2)", "a cache's takes `every=`"),
        ("K.append(x, every=0)", "`every` must be from 1"),
        ("K.append(x, every=2); V.append(x); logits = attend(x, K, V, over=vocab)", "at the same steps"),
        ("K.append(x); logits = attend(x, [K, K], [K], over=vocab)", "as many of values"),
        ("K.append(x); logits = x * sum(dot(K, x, vocab), context)", "scored only to pick among them"),
        ("K.append(x); best = top_rows(x, 2)", "write `top_rows"),
        ("K.append(x); best = top_rows(dot(K, x, vocab) - index(context), 2)", "write `top_rows"),
        ("Short.append(x); best = top_rows(dot(Short, x, vocab), 2)", "only from a cache that keeps all"),
        ("K.append(x); logits = attend(x, K[pos], K, over=vocab)", "by the rows from `top_rows`"),
        ("S = tanh(W @ S + 1)[vocab' -> vocab] + x; logits = S", "next value of `S` waits for a matrix"),
        ("logits = x[T[token]]", r"this index takes \[rows\]"),
    ],
)
def test_mistakes(lines, cause, tmp_path):
    (spec := tmp_path / "spec.yaml").write_text(f"{SPEC}  {lines}\n")
    with pytest.raises(kogc.KogcError, match=rf"spec.yaml:\d+.*{cause}"):
        kogc.load(spec, "random", "cpu", context=64)
