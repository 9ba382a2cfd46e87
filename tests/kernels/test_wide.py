"""Wide steps. test_matrix.py also runs every checkpoint through them."""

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
from kogc.ir.phases import Epilogue, Sync
from kogc.ir.text import schedule_text
from kogc.target import load_target
from kogc.tools.explain.account import account_for
from kogc.verify.schedule import verify
from tests.support.accuracy import TOLERANCES, assert_close, assert_wide_equals_narrow, golden
from tests.support.engines import changed_target, emulated, planted, schedule_of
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


def test_a_window_that_wraps_several_times_within_a_step():
    tokens, expected = golden(CASES / "gpt_oss")
    with kogc.load(CASES / "gpt_oss", target="cpu", blocks=2) as engine:
        manifest = engine._backend.manifest
        assert 2 * min(region.tokens for region in manifest.regions) < manifest.step_tokens < len(tokens)
        assert_close(engine.logits(tokens[:60], 57), expected[57:60], TOLERANCES["cpu"])
        assert_wide_equals_narrow(engine, tokens[:60])


def test_every_length_of_the_last_step(tmp_path, monkeypatch):
    tokens, _ = golden(CASES / "granite_moe")
    monkeypatch.setenv("KOGC_NO_AVX512", "1")  # this kernel is loaded nowhere else
    with kogc.load(CASES / "granite_moe", target=changed_target(tmp_path, "cpu", step_tokens=7), blocks=3) as engine:
        narrow = engine.logits(tokens[:17])
        assert all(np.array_equal(engine.logits(tokens[:17], first), narrow[first:]) for first in range(17))


@pytest.mark.parametrize("target", ["cpu", *gpus])
def test_routes_that_repeat_an_expert_or_leave_the_range(target, tmp_path):
    """One expert has more picks than a turn holds, and some slots get no turn."""
    (path := tmp_path / "spec.yaml").write_text(ODD_ROUTES)
    tokens = list(range(1, 20)) * (1 + (target == "cpu") * 2)
    with kogc.load(path, "random", "reference", context=64) as reference:
        expected = reference.logits(tokens)
    with kogc.load(path, "random", target, context=64, blocks=3, emulate=target != "cpu") as engine:
        assert any(product.union for product in engine._backend.manifest.wide_products)
        assert_close(assert_wide_equals_narrow(engine, tokens), expected, TOLERANCES["cpu"])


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
                assert_wide_equals_narrow(engine, tokens)

    check()


def test_shared_memory_sets_the_width_and_decoding_keeps_its_ring(tmp_path):
    wide = schedule_of("qwen3-8b", "mi300x")
    narrow = schedule_of("qwen3-8b", changed_target(tmp_path, "mi300x", step_tokens=1))
    assert (wide.step_tokens, narrow.step_tokens) == (4, 1)
    assert wide.shared_bytes <= 65536
    assert schedule_text(replace(wide, wide=None)) == schedule_text(narrow)
    assert schedule_of("qwen3-8b", "mi355x").step_tokens == 8
    assert "lm_head" not in [phase.first.name for phase in wide.wide.phases]


def test_explain_gives_the_width_and_the_time_to_the_first_token(tmp_path):
    model = resolve("llama-3.2-1b", weights=False)
    wide, narrow = (
        account_for(model, load_target(target), {}, 1000).facts
        for target in ("h200", changed_target(tmp_path, "h200", step_tokens=1))
    )
    assert (wide["step_tokens"], narrow["step_tokens"]) == (8, 1)
    decoding = 1000 / narrow["predicted_tokens_per_s"][1]
    assert 0.6 * decoding < narrow["predicted_first_token_s"][0] < decoding  # the head is a fifth of its weights
    assert 1 / 8 < wide["predicted_first_token_s"][0] / narrow["predicted_first_token_s"][0] < 1 / 2


def test_too_wide_a_target_is_refused(tmp_path):
    with pytest.raises(kogc.KogcError, match="`step_tokens` must be at most 8"):
        load_target(changed_target(tmp_path, "mi300x", step_tokens=9))


@pytest.mark.parametrize("target", gpus[:1])
def test_a_withheld_hand_off_is_named(target, tmp_path):
    faults = {"publish": "if (b.phase != WIDE_PHASE + 2 || b.pos != 2) {}"}
    with planted(tmp_path, CASES / "llama", target, 1, faults) as engine:
        with pytest.raises(
            kogc.KogcError, match=r"in a wide step \(layer 0: wo\), waited 10 s for word \d+ of `attend`"
        ):
            next(engine.generate([3] * 6))
        assert engine.reused_tokens == 0
        assert len(list(engine.generate([3] * 3, 2, ignore_eos=True))) == 2
        assert engine.reused_tokens == 0


def with_phase(schedule, name, change):
    phases = [change(each) if each.first.name == name else each for each in schedule.wide.phases]
    return replace(schedule, wide=replace(schedule.wide, phases=tuple(filter(None, phases))))


def without(part, kind):
    return replace(part, steps=tuple(step for step in part.steps if not isinstance(step, kind)))


def over_operand(phase):
    return replace(phase, partials=phase.partials._replace(offset=phase.first.locals["operand"].offset))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda s: with_phase(s, "attention", lambda phase: None), "otherwise than"),
        (
            lambda s: with_phase(s, "wo", lambda phase: replace(phase, rest=without(phase.rest, Epilogue))),
            "otherwise than",
        ),
        (
            lambda s: with_phase(s, "router", lambda phase: replace(phase, first=without(phase.first, Sync))),
            "no barrier",
        ),
        (lambda s: with_phase(s, "router", over_operand), "another token's operand"),
        (lambda s: with_phase(s, "route", lambda phase: replace(phase, plan=None)), "plan has no producer"),
        (
            lambda s: replace(s, wide=replace(s.wide, resident_bytes=s.wide.resident_bytes - 32)),
            "over the next token's",
        ),
        (lambda s: replace(s, wide=replace(s.wide, local_bytes=s.wide.local_bytes - 128)), "over the ring"),
    ],
)
def test_the_verifier_finds_planted_faults(fault, message):
    verify(schedule := schedule_of(CASES / "gpt_oss", "h200", 4))
    with pytest.raises(ScheduleFault, match=message):
        verify(fault(schedule))
