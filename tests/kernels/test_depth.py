"""A GPU takes any residual at any size: depth costs no shared memory or code, and what does not fit is spilled."""

import numpy as np
import pytest

import kogc
from kogc.codegen.phase import emit_phase
from kogc.codegen.symbols import Tables
from kogc.ir.places import FRESH_ROWS
from kogc.verify.schedule import verify
from tests.support.accuracy import TOLERANCES, assert_close, assert_same_bits_at_any_width
from tests.support.engines import changed_target, emulated, schedule_of
from tests.support.residuals import REAL, RESIDUALS, SWITCHES, TINY, spec_of

FULL = pytest.mark.full
TINY_LANES = TINY | {"ffn": 16, "kv": 1}


def cases(every, usual):
    """All of them, of which only the usual ones run by default."""
    return [pytest.param(*case, marks=() if case in usual else FULL) for case in every]


def needs(schedule):
    tables = Tables(schedule.target.blocks)
    bodies = {emit_phase(schedule, schedule.decode, phase, tables).function for phase in schedule.decode.phases}
    return schedule.decode.local_bytes, schedule.decode.spill_bytes, len(bodies)


def agrees(spec, target, tp, blocks, tokens):
    with kogc.load(spec, "random", "reference", context=64) as reference:
        tokens = np.random.default_rng(0).integers(reference.vocab, size=tokens)
        expected = reference.logits(tokens)
    with kogc.load(spec, "random", target, tp, context=64, emulate="cpu" not in str(target), blocks=blocks) as engine:
        found = engine.logits(tokens)
        assert_close(found, expected, TOLERANCES["cpu"])
        assert np.array_equal(engine.logits(tokens, len(tokens) - 1), found[-1:])
        assert next(engine.generate(tokens)) == found[-1].argmax()


@pytest.mark.parametrize(
    ("name", "tp"),
    cases(
        [(name, tp) for name in (*RESIDUALS, *SWITCHES) for tp in (1, 2, 8)],
        [("sandwich", 8), ("running sum", 1), ("no delay", 8), ("all", 1)],
    ),
)
def test_depth_costs_no_shared_memory_and_no_code(tmp_path, name, tp):
    sizes = {"window": 2048} if name in SWITCHES else REAL | {"hidden": 1152 if tp == 2 else 3840}
    shallow, deep = (schedule_of(spec_of(tmp_path, name, n, sizes), "mi300x", 32, tp=tp) for n in (7, 10))
    verify(deep)
    assert needs(shallow) == needs(deep)


@pytest.mark.parametrize("name", ["post-norm", "sandwich"])
def test_a_norm_after_the_sublayer_adds_no_hand_off(tmp_path, name):
    normed = schedule_of(spec_of(tmp_path, name, 3, {}), "h100")
    assert normed.handoffs == schedule_of(spec_of(tmp_path, "LayerNorm after", 3, {}), "h100").handoffs == 6 * 3 + 1


@pytest.mark.parametrize(
    ("name", "tp", "poll_words"),
    cases(
        [(name, *each) for name in (*RESIDUALS, *SWITCHES) for each in ((1, 16384), (2, 64))],
        [("scaled", 1, 16384)],
    ),
)
def test_residuals_agree_with_the_reference(tmp_path, name, tp, poll_words):
    """With few words to poll, relays come at once; with many, late."""
    spec = spec_of(tmp_path, name, 7, TINY_LANES if name in SWITCHES else TINY)
    agrees(spec, changed_target(tmp_path, "cpu", poll_words=poll_words), tp, 3, 12)


@emulated
@pytest.mark.parametrize(
    ("name", "target", "tp", "shared_bytes"),
    cases(
        [
            ("post-norm", "mi300x", 1, 21504),
            ("sandwich", "h100", 2, 70656),
            ("sandwich", "h100", 1, 232448),
            ("all", "mi300x", 2, 21504),
        ],
        [("post-norm", "mi300x", 1, 21504)],
    ),
)
def test_emulated_residuals_and_spills_agree_with_the_reference(tmp_path, name, target, tp, shared_bytes):
    sizes = (TINY_LANES if name in SWITCHES else TINY) | {"hidden": 384, "vocab": 2048}
    spec, chip = spec_of(tmp_path, name, 3, sizes), changed_target(tmp_path, target, shared_bytes=shared_bytes)
    assert (schedule_of(spec, chip, 2, 64, tp).decode.spill_bytes > 0) == (shared_bytes < 100_000)
    agrees(spec, chip, tp, 2, 3)


@emulated
@pytest.mark.parametrize(
    ("name", "target", "tp", "shared_bytes"),
    cases([("post-norm", "mi300x", 1, 21504), ("sandwich", "h100", 2, 70656)], [("post-norm", "mi300x", 1, 21504)]),
)
def test_several_tokens_may_spill_what_decoding_spills(tmp_path, name, target, tp, shared_bytes):
    spec = spec_of(tmp_path, name, 3, TINY | {"hidden": 384, "vocab": 2048})
    chip = changed_target(tmp_path, target, shared_bytes=shared_bytes)
    step = schedule_of(spec, chip, 2, 64, tp).programs[1]
    buffers = [each for phase in step.phases[: step.prompt_phases] for each in phase.locals.items()]
    assert any(local.is_spilled and key != FRESH_ROWS for key, local in buffers)
    with kogc.load(spec, "random", chip, tp, context=64, emulate=True, blocks=2) as engine:
        assert_same_bits_at_any_width(engine, list(range(1, 12)))


WIDE_ROWS = """\
params: {vocab: 16, hidden: 16, head: 2, dim: %d, wide: %d, window: context}
weights:
  embed: embed [vocab, hidden]
  wq: q [head, dim] <- [hidden]
  wk, wv: kv [dim | wide] <- [hidden]
  out: out [vocab] <- [head, wide]
state:
  K, Index: cache [window, dim]
  V: cache [window, wide]
decode: |
  x = embed[token]
  K.append(wk @ x); V.append(wv @ x); Index.append(-(wk @ x))
  best = top_rows(sum(dot(Index, wq @ x, dim), head), 2)
  logits = out @ attend(wq @ x, K[best], V[best], over=dim)
"""


@emulated
@pytest.mark.full
@pytest.mark.parametrize(("target", "key"), [("h100", 1024), ("mi300x", 2048)])
def test_attention_takes_rows_wider_than_a_warps_registers(tmp_path, target, key):
    (spec := tmp_path / "rows.yaml").write_text(WIDE_ROWS % (key, 1500))
    agrees(spec, target, 1, 2, 4)


def test_a_search_of_rows_too_wide_for_a_warp_is_refused(tmp_path):
    (spec := tmp_path / "rows.yaml").write_text(WIDE_ROWS % (1032, 8))
    with pytest.raises(kogc.KogcError, match=r"rows.yaml:\d+.*`top_rows` on h100 scores rows up to 1,024 wide"):
        schedule_of(spec, "h100", 2, 64)


@pytest.mark.parametrize(
    ("model", "params", "blocks"),
    [
        ("smollm2-135m", "{layers: 2}", 8),
        ("qwen3-8b", "{layers: 2}", 1),
        ("llama-3.2-1b", "{layers: 2, hidden: 32768}", 64),
        ("gpt-oss-20b", "{layers: 2, hidden: 16384}", 2),
        ("qwen3-coder-next", "{layers: 4}", 2),
        ("deepseek-v4-flash", "{layers: 3}", 3),
    ],
)
def test_few_blocks_and_wide_models_fit_64_kb(tmp_path, model, params, blocks):
    (spec := tmp_path / "large.yaml").write_text(f"extends: {model}\nparams: {params}\n")
    verify(schedule := schedule_of(spec, "mi300x", blocks))
    assert (schedule.decode.spill_bytes > 0) == (blocks < 64)  # width alone only makes more panels


def test_a_panel_narrows_until_it_fits(tmp_path):
    def scheduled(shared_bytes):
        chip = changed_target(tmp_path, "mi300x", shared_bytes=shared_bytes)
        verify(schedule := schedule_of(spec_of(tmp_path, "sandwich", 1, {}), chip, 8))
        return max(phase.matmul.layout.panel for phase in schedule.decode.phases if phase.matmul)

    assert scheduled(65536) > 4 * scheduled(20480)
    with pytest.raises(kogc.KogcError, match=r"does not fit mi300x.*bytes of shared memory.*`shared_bytes`"):
        scheduled(18560)
