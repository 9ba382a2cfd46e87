"""Steps whose turns go to other blocks or to teams: the same bits as decoding, and no row read too early."""

import numpy as np
import pytest

import kogc
from kogc.ir.instructions import Attention, keeps_step
from tests.support.accuracy import TOLERANCES, assert_close, assert_same_bits_at_any_width, golden
from tests.support.drafting import assert_drafts_change_nothing
from tests.support.engines import changed_target, chunked, emulated, planting, schedule_of
from tests.support.inputs import write
from tests.support.paths import CASES

pytestmark = emulated
FULL = pytest.mark.full
# A window, a chunked one, a whole cache whose values start its keys, and a window of every second token.
CACHES = """
params: {{vocab: 24, hidden: 16, head: 2, dim: 40, out: 6, window: {window}, pooled: 8}}
weights:
  embed: embed [vocab, hidden]
  top: top [vocab] <- [hidden]
  wq: "{{layer}}.q [head, dim] <- [hidden]"
  wk: "{{layer}}.k [dim] <- [hidden]"
  wv: "{{layer}}.v [out] <- [hidden]"
  wo: "{{layer}}.o [hidden] <- [head, out]"
  ws: "{{layer}}.s [hidden] <- [head, dim]"
state:
  K: cache [window, dim]
  V: cache [window, out]
  All: cache [context, dim]
  Few: cache [pooled, dim]
decode: |
  x = embed[token]
  for layer in {layers}:
    q, k = wq @ x, wk @ x
    k = k * rsqrt(mean(k * k, dim))
    if layer < 2:
      K.append(k); V.append(wv @ x)
      x += wo @ attend(q, K, V, over=dim, chunked=layer == 1)
    elif layer == 2:
      All.append(k)
      x += ws @ attend(q, All, All, over=dim)
    else:
      Few.append(k, every=2)
      x += ws @ attend(q, Few, Few, over=dim, sink=0)
  logits = top @ x
"""
TOKENS = np.random.default_rng(0).integers(24, size=90).tolist()


def caches(folder, window, layers):
    return write(folder / "caches.yaml", CACHES.format(window=window, layers=layers))


def spread_caches(spec, chip, blocks, context):
    phases = schedule_of(spec, chip, blocks, context).programs[1].phases
    return [
        phase.instructions[-1] for phase in phases if phase.spread and isinstance(phase.instructions[-1], Attention)
    ]


@pytest.mark.parametrize(
    ("target", "chunk", "window", "layers", "count"),
    [
        ("h200", 4, 11, 4, 29),
        ("mi300x", 64, 66, 1, 76),
        pytest.param("mi300x", 4, 11, 4, 29, marks=FULL),
        pytest.param("h200", 64, 66, 4, 90, marks=FULL),
        pytest.param("rtx4090", 16, 8, 4, 40, marks=FULL),
    ],
)
def test_other_blocks_take_the_turns_at_every_kind_of_cache(target, chunk, window, layers, count, tmp_path):
    spec, tokens = caches(tmp_path, window, layers), TOKENS[:count]
    chip = changed_target(tmp_path, target, attention_chunk=chunk, attention_splits=2)
    assert len(spread_caches(spec, chip, 5, 128)) == layers
    with kogc.load(spec, "random", "reference", context=128) as reference:
        expected = reference.logits(tokens)
    with kogc.load(spec, "random", chip, context=128, blocks=5, emulate=True, parallel=3) as engine, chunked(0):
        assert_close(assert_same_bits_at_any_width(engine, tokens), expected, TOLERANCES["cpu"])
        assert_drafts_change_nothing(engine, tokens[: max(window - 4, 18)], 3)
        prompts = [tokens[3 : window + 1], tokens[5:7], tokens[1:10]]
        together = [engine.submit(each, max_tokens=4) for each in prompts]
        assert [list(each) for each in together] == [list(engine.generate(each, 4)) for each in prompts]


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"fresh-row": ""}, "a word that block . wrote"),
        ({"await-saves": ""}, "a word that block . wrote"),
        pytest.param({"fence": ""}, "a word that block . wrote", marks=FULL),
    ],
)
def test_a_row_that_is_read_too_early_shows(faults, message, tmp_path, monkeypatch):
    monkeypatch.setenv("KOGC_CACHE_DIR", str(tmp_path))
    chip = changed_target(tmp_path, "h200", attention_chunk=4, attention_splits=2)
    with planting(faults):
        engine = kogc.load(caches(tmp_path, 11, 1), "random", chip, context=128, blocks=5, emulate=True)
    with engine, chunked(0), pytest.raises(kogc.KogcError, match=message):
        assert_same_bits_at_any_width(engine, TOKENS[:40])


@pytest.mark.parametrize(
    ("case", "target", "tp", "width"),
    [
        ("gpt_oss", "mi300x", 2, 6),
        pytest.param("gpt_oss", "h200", 2, 8, marks=FULL),
        pytest.param("deepseek_v3", "h200", 1, 7, marks=FULL),
        pytest.param("qwen3_moe", "mi300x", 1, 3, marks=FULL),
    ],
)
def test_checkpoints_on_a_grid_with_blocks_to_spare(case, target, tp, width, tmp_path):
    chip = changed_target(tmp_path, target, step_tokens=width, attention_chunk=4, attention_splits=2)
    schedule, (tokens, expected) = schedule_of(CASES / case, chip, 8, tp=tp), golden(CASES / case)
    phases = schedule.programs[1].phases
    assert any(phase.spread and phase.prelude for phase in phases)
    assert any(keeps_step(phase.prelude[-1].team, phase.prelude, schedule.target) for phase in phases if phase.prelude)
    with kogc.load(CASES / case, target=chip, tp=tp, blocks=8, emulate=True) as engine, chunked(0):
        assert_close(assert_same_bits_at_any_width(engine, tokens[:15]), expected[:15], TOLERANCES["gpu"])


@pytest.mark.parametrize("target", ["h200", pytest.param("mi300x", marks=FULL)])
def test_idle_blocks_take_some_of_a_router_s_tokens(target, tmp_path):
    """Steps of 8, 3 and 2 tokens, so that the last of a task's blocks has the fewest, as many, and none."""
    sizes = "layers: 1, vocab: 50, kv: 2, group: 1, dim: 16, hidden: 128, ffn: 64, expert: 6"
    spec = write(tmp_path / "spec.yaml", f"extends: gpt-oss-20b\nparams: {{{sizes}}}\n")
    chip = changed_target(tmp_path, target, poll_words=200)
    phases = schedule_of(spec, chip, 6, 64, 2).programs[1].phases
    assert [phase.takers for phase in phases if phase.name == "router"] == [3]
    with kogc.load(spec, "random", "reference", context=64) as reference:
        expected = reference.logits(TOKENS[:11])
    with kogc.load(spec, "random", chip, tp=2, blocks=6, context=64, emulate=True) as engine, chunked(0):
        assert_close(assert_same_bits_at_any_width(engine, TOKENS[:11]), expected, TOLERANCES["cpu"])
