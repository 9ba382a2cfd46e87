"""Steps of several tokens. test_matrix.py also runs every checkpoint through them."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

import kogc
from kogc.base.errors import ScheduleFault
from kogc.compiler.model import resolve
from kogc.compiler.prompts import with_prompts
from kogc.ir.instructions import Sync
from kogc.ir.text import schedule_text
from kogc.spec.spec import load_spec, shipped_specs
from kogc.target import load_target
from kogc.tools.check.kernel import logits_of
from kogc.tools.explain.account import account_for
from kogc.verify.schedule import verify
from tests.support.accuracy import (
    TOLERANCES,
    assert_close,
    assert_close_after_chunks,
    assert_same_bits_at_any_width,
    golden,
)
from tests.support.engines import (
    at_the_other_width,
    changed_target,
    chunked,
    emulated,
    planted,
    schedule_of,
    with_program,
)
from tests.support.inputs import write
from tests.support.paths import CASES
from tests.support.random_specs import examples, specs

gpus = [pytest.param(name, marks=emulated) for name in ("h200", "mi300x")]
ODD_ROUTES = """
params: {vocab: 20, hidden: 33, ffn: 40, dim: 8, expert: 5, chosen: 3, window: 32}
weights:
  embed: embed [vocab, hidden]
  head: head [vocab] <- [dim]
  gate, up: gate_up [expert, ffn, 1 | 1] <- [hidden] + bias
  down: down [expert, hidden] <- [ffn]
  wq, wk, wv: "{q,k,v} [dim] <- [hidden]"
state:
  K, V: cache [window, dim]
decode: |
  x = embed[token]
  e = clip(index(chosen) * (pos // 8) - 1, 0, expert - 1)
  x += sum((1 + index(chosen)) * swiglu(x, gate[expert=e], up[expert=e], down[expert=e]), chosen)
  K.append(wk @ x); V.append(wv @ x)
  logits = head @ attend(wq @ x, K, V, over=dim)
"""
ROTATING = "(index(chosen) + 2 * pos) % expert"
ADDED_UP = """
params: {{vocab: 20, hidden: {hidden}, ffn: {ffn}, dim: 8, expert: 5, chosen: 3, window: 32}}
weights:
  embed: embed [vocab, hidden]
  head: head [vocab] <- [dim]
  up: up [expert, ffn] <- [hidden]
  down: down [expert, hidden] <- [ffn]
  wq, wk, wv, wg: "{{q,k,v,g}} [dim] <- [hidden]"
state:
  K, V: cache [window, dim]
decode: |
  x = embed[token]
  e = {route}
  g = wg @ x
  h = up[expert=e] @ x
  x += {added}
  K.append(wk @ x); V.append(wv @ x)
  logits = head @ attend(wq @ x + g, K, V, over=dim)
"""
# `second`'s epilogue needs a received vector and some scalars, which went into its operand too.
CROSSING = """
params: {vocab: 20, hidden: 200, ffn: 24, dim: 8, window: 32}
weights:
  embed: embed [vocab, dim]
  head: head [vocab] <- [dim]
  first: first [hidden] <- [dim]
  second: second [ffn] <- [hidden]
  wq, wk, wv: "{q,k,v} [dim] <- [ffn]"
state:
  K, V: cache [window, dim]
decode: |
  x = first @ embed[token]
  scale = rsqrt(sum(x * x, hidden))
  h = softmax(x * scale, hidden) + x * scale
  y = second @ h * scale + max(h, hidden)
  K.append(wk @ y); V.append(wv @ y)
  logits = head @ attend(wq @ y, K, V, over=dim)
"""


# The first warp alone works out `a` and then `p`, both before the matmul and after it.
IN_ONE_WARP = """
params: {vocab: 100, hidden: 64, s: 3, m: 64}
weights:
  embed: embed [vocab, hidden]
  out: out [vocab] <- [hidden]
  wg: wg [s] <- [hidden]
  wx: wx [s, m] <- [hidden]
  pb: pb [s, hidden]
  wo: wo [hidden] <- [m]
decode: |
  x = embed[token]
  g = wg @ x
  y = wx @ x
  a = exp(g - max(g, s))
  p = tanh(a)
  logits = out @ (wo @ sum((p + a) * y, s) + sum((p - a) * pb, s))
"""


def test_a_warp_s_lanes_meet_again_for_a_value_that_is_worked_out_again(tmp_path):
    (path := tmp_path / "spec.yaml").write_text(IN_ONE_WARP)
    verify(schedule := schedule_of(path, "h100", context=64))
    counts = [sum(phase.instructions.count(Sync(in_warp=True)) for phase in each.phases) for each in schedule.programs]
    assert counts == [1, 2]


@pytest.mark.parametrize("target", ["cpu", *gpus])
def test_values_that_cross_a_shared_matmul_are_worked_out_again(target, tmp_path):
    (path := tmp_path / "spec.yaml").write_text(CROSSING)
    chip, tokens = changed_target(tmp_path, target, panel_columns=128), list(range(1, 12))
    with kogc.load(path, "random", "reference", context=64) as reference:
        expected = reference.logits(tokens)
    with kogc.load(path, "random", chip, context=64, blocks=3, emulate=target != "cpu") as engine:
        assert_close(assert_same_bits_at_any_width(engine, tokens), expected, TOLERANCES["cpu"])

    def once(phase):
        """With one buffer for all tokens: a team's own copy would outlast the matmul."""
        if phase.name != "second":
            return phase
        at, (received,) = phase.instructions.index(phase.matmul), phase.instructions[0].nodes
        before, after = phase.instructions[:at], phase.instructions[at:]
        kept = *before, *(each for each in after if each == Sync() or each not in before)
        buffers = {**phase.locals, received: phase.locals[received]._replace(copies=1)}
        return replace(phase, instructions=kept, locals=buffers, team=0)

    schedule = schedule_of(path, chip, 3, 64)
    with pytest.raises(ScheduleFault, match=r"`second` reads its block's .* after early buffer reuse"):
        verify(with_program(schedule, 1, phases=tuple(map(once, schedule.programs[1].phases))))


def test_a_window_that_wraps_several_times_within_a_step():
    tokens, expected = golden(CASES / "gpt_oss")
    with kogc.load(CASES / "gpt_oss", target="cpu", blocks=2) as engine:
        manifest = engine._backend.manifest
        assert 2 * min(region.tokens for region in manifest.regions) < manifest.step_tokens < len(tokens)
        assert_close(engine.logits(tokens[:60], 57), expected[57:60], TOLERANCES["cpu"])
        assert_same_bits_at_any_width(engine, tokens[:60])


def test_many_tokens_and_several_runs_of_columns_at_either_width_of_vectors(tmp_path):
    sizes = "vocab: 50, hidden: 70, layers: 2, kv: 1, group: 2, dim: 80, ffn: 1700"
    spec, found = write(tmp_path / "wide.yaml", f"extends: llama-3.2-1b\nparams: {{{sizes}}}\n"), []
    tokens = [*range(50), *range(27)]
    with kogc.load(spec, "random", "reference") as reference:
        expected = reference.logits(tokens)
    for way in (contextlib.nullcontext(), at_the_other_width(tmp_path)):
        with way, kogc.load(spec, "random", "cpu", blocks=2, prompts="fast") as engine, chunked(0):
            found.append(assert_same_bits_at_any_width(engine, tokens))
            assert_close_after_chunks(engine, tokens, expected, TOLERANCES["cpu"])
    assert np.array_equal(*found)
    assert_close(found[0], expected, TOLERANCES["cpu"])


def test_every_length_of_the_last_step(tmp_path, monkeypatch):
    tokens, _ = golden(CASES / "granite_moe")
    monkeypatch.setenv("KOGC_NO_AVX512", "1")  # this kernel is loaded nowhere else
    with kogc.load(CASES / "granite_moe", target=changed_target(tmp_path, "cpu", step_tokens=7), blocks=3) as engine:
        decoded = logits_of(engine, tokens[:17])
        for first in range(17):
            assert np.array_equal(logits_of(engine, tokens[:17], first, together=True), decoded[first:])


@pytest.mark.parametrize("target", ["cpu", *gpus])
def test_routes_that_repeat_an_expert_or_leave_the_range(target, tmp_path):
    """One expert has more picks than a group holds, and some slots get no group."""
    (path := tmp_path / "spec.yaml").write_text(ODD_ROUTES)
    tokens = list(range(1, 20)) * (1 + (target == "cpu") * 2)
    with kogc.load(path, "random", "reference", context=64) as reference:
        expected = reference.logits(tokens)
    with kogc.load(path, "random", target, context=64, blocks=3, emulate=target != "cpu") as engine:
        assert any(fetch.by_expert for fetch in engine._backend.manifest.programs[1].fetches)
        assert_close(assert_same_bits_at_any_width(engine, tokens), expected, TOLERANCES["cpu"])


@pytest.mark.parametrize(
    ("ffn", "hidden", "route", "added"),
    [
        pytest.param(
            40, 33, "clip(index(chosen) * (pos // 8) - 1, 0, 4)", "sum(down[expert=e] @ h, chosen)", id="repeats"
        ),
        pytest.param(100, 130, ROTATING, "sum(down[expert=e] @ h, chosen)", id="tall", marks=pytest.mark.full),
        pytest.param(100, 130, ROTATING, "sum(down[expert=e] @ (h * rsqrt(sum(h * h, ffn))), chosen)", id="prelude"),
        pytest.param(
            100, 64, ROTATING, "sum(down[expert=e] @ (h * tanh(sum(g, dim))), chosen) + max(g, dim)", id="again"
        ),
    ],
)
@pytest.mark.parametrize("target", gpus)
def test_experts_that_are_added_up_are_streamed_once_for_all_tokens(target, ffn, hidden, route, added, tmp_path):
    """Tokens meet their experts in other orders than decoding does, and at other slots than their neighbours."""
    path = write(tmp_path / "spec.yaml", ADDED_UP.format(ffn=ffn, hidden=hidden, route=route, added=added))
    tokens, chip = list(range(1, 20)), changed_target(tmp_path, target, panel_columns=64)
    with kogc.load(path, "random", "reference", context=64) as reference:
        expected = reference.logits(tokens)
    with kogc.load(path, "random", chip, context=64, blocks=3, emulate=True) as engine:
        manifest = engine._backend.manifest
        fetches = zip(manifest.products, manifest.programs[1].fetches, strict=True)
        assert [fetch.by_expert for product, fetch in fetches if product.layout.slots > 1] == [True]
        assert_close(assert_same_bits_at_any_width(engine, tokens), expected, TOLERANCES["cpu"])


@pytest.mark.parametrize(("tp", "group"), [(2, 1), (8, 2)])
def test_only_experts_that_arrive_quickly_share_a_panel(tp, group, tmp_path):
    spec = write(tmp_path / "narrow.yaml", "extends: mixtral-8x7b\nparams: {layers: 1, ffn: 2048}\n")
    matmuls = (phase.matmul for phase in schedule_of(spec, "h200", tp=tp).decode.phases if phase.matmul)
    assert [matmul.layout.group for matmul in matmuls if matmul.layout.slots > 1] == [group]


@pytest.mark.parametrize("count", [1, pytest.param(12, marks=pytest.mark.full)])
@pytest.mark.parametrize("target", ["cpu", *gpus])
def test_random_specs(target, count):
    @seed(f"{target} {count}")
    @examples(count)
    @given(specs(last="sunk"), st.sampled_from([(3, 1), (2, 2), (5, 1), (1, 1)]), st.sampled_from([3, 8, 2, 5]))
    def check(text, grid, width):
        with tempfile.TemporaryDirectory() as folder:
            (spec := Path(folder, "spec.yaml")).write_text(text)
            small = {"attention_chunk": 4} if target != "cpu" else {}
            chip = changed_target(Path(folder), target, panel_columns=64, poll_words=64, step_tokens=width, **small)
            with kogc.load(spec, "random", chip, grid[1], 128, target != "cpu", grid[0]) as engine:
                assert engine._backend.manifest.step_tokens == width
                tokens = np.random.default_rng(0).integers(engine.vocab, size=11)
                assert_same_bits_at_any_width(engine, tokens)

    check()


def test_shared_memory_sets_the_width_and_decoding_keeps_its_ring(tmp_path):
    both = schedule_of("qwen3-8b", "mi300x")
    alone = schedule_of("qwen3-8b", changed_target(tmp_path, "mi300x", step_tokens=1))
    assert (both.step_tokens, alone.step_tokens) == (8, 1)
    assert both.shared_bytes <= 65536
    assert schedule_text(replace(both, programs=both.programs[:1])) == schedule_text(alone)
    assert schedule_of("qwen3-8b", "mi355x").step_tokens == 8


SHIPPED = [name for name, path in shipped_specs().items() if load_spec(path).config.values]
# On MI300X.
NARROWER = {"deepseek-v4-flash": 6, "deepseek-v4-pro": 6, "gemma-4-e4b": 5, "gemma-4-26b-a4b": 4, "gemma-4-31b": 5}


@pytest.mark.full
@pytest.mark.parametrize("model", SHIPPED)
def test_no_shipped_model_s_step_gets_narrower(model):
    assert schedule_of(model, "h200").step_tokens == 8
    assert schedule_of(model, "mi300x").step_tokens >= NARROWER.get(model, 8)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        pytest.param(name, target, marks=() if name == "deepseek-v3" else pytest.mark.full)
        for name in SHIPPED
        for target in ("h200", "mi300x")
    ],
)
def test_four_tokens_leave_half_of_the_ring(model, target, tmp_path):
    schedule = schedule_of(model, changed_target(tmp_path, target, step_tokens=4))
    decoding, several = schedule.programs
    assert schedule.step_tokens == 4
    assert 2 * several.ring_bytes >= decoding.ring_bytes


def test_each_token_polls_what_decoding_does():
    schedule = schedule_of("llama-3.2-1b", "h100")
    decoding, several = ([node for phase in each.phases for node in phase.waits()] for each in schedule.programs)
    assert several == decoding


def test_explain_gives_the_width_and_the_time_to_the_first_token(tmp_path):
    model = with_prompts(resolve("llama-3.2-1b", weights=False), "exact")
    several, single = (
        account_for(model, load_target(target), {}, 1000).facts
        for target in ("h200", changed_target(tmp_path, "h200", step_tokens=1))
    )
    assert (several["step_tokens"], single["step_tokens"]) == (8, 1)
    decoding = 1000 / single["predicted_tokens_per_s"][1]
    assert 0.6 * decoding < single["predicted_first_token_s"][0] < decoding  # the head is a fifth of its weights
    assert 1 / 8 < several["predicted_first_token_s"][0] / single["predicted_first_token_s"][0] < 1 / 2


def test_too_wide_a_target_is_refused(tmp_path):
    with pytest.raises(kogc.KogcError, match="`step_tokens` must be at most 8"):
        load_target(changed_target(tmp_path, "mi300x", step_tokens=9))


@pytest.mark.parametrize("target", gpus[:1])
def test_a_withheld_hand_off_is_named(target, tmp_path):
    faults = {"publish": "if (b.phase != MultiToken::FIRST_PHASE + 2 || b.token != 2) {}"}
    with planted(tmp_path, CASES / "llama", target, 1, faults) as engine:
        with pytest.raises(
            kogc.KogcError, match=r"in a multi-token step \(layer 0: wo\), waited 10 s for word \d+ of `attend`"
        ):
            next(engine.generate([3] * 6))
        assert engine.reused_tokens == 0
        assert len(list(engine.generate([3] * 3, 2, ignore_eos=True))) == 2
        assert engine.reused_tokens == 0
