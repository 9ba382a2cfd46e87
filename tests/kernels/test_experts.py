"""Routing: `topk`, what the scheduler makes of the published mixtures of experts, and whether they fit."""

from dataclasses import replace

import numpy as np
import pytest

import kogc
from kogc.base.errors import ScheduleFault
from kogc.compiler.model import Model, resolve
from kogc.compiler.pipeline import generate
from kogc.ir.instructions import MatMul, SignalRoute
from kogc.target import load_target
from kogc.verify.schedule import verify
from tests.support.accuracy import TOLERANCES, assert_close, golden
from tests.support.engines import changed_target, emulated, planted, schedule_of, with_program
from tests.support.inputs import write
from tests.support.paths import CASES

# Parameters, and weight bytes a token, from the published configs and formats.
PUBLISHED = {
    "gpt-oss-20b": (20.91e9, 3.7e9),
    "gpt-oss-120b": (116.83e9, 5.0e9),
    "deepseek-v3": (671.0e9, 38e9),
    "kimi-k2.6": (1026.4e9, 33e9),
    "qwen3-30b-a3b": (30.53e9, 6.1e9),
    "qwen3-coder-480b": (480.2e9, 36e9),
    "qwen3-coder-next": (79.67e9, 7.1e9),
    "deepseek-v4-flash": (284.3e9, 11e9),
    "deepseek-v4-pro": (1573.0e9, 40e9),
}


def cut(folder, model, params):
    return write(folder / "cut.yaml", f"extends: {model}\nparams: {{{params}}}\n")


@pytest.mark.parametrize(
    "model", [pytest.param(m, marks=[pytest.mark.full] * (size > 200e9)) for m, (size, _) in PUBLISHED.items()]
)
def test_sizes_are_the_published_ones(model):
    _, built = generate(resolve(model, weights=False), load_target("cpu", 1), {})
    assert built.parameters == pytest.approx(PUBLISHED[model][0], rel=0.001)
    assert built.weight_bytes_per_token == pytest.approx(PUBLISHED[model][1], rel=0.02)


@pytest.mark.parametrize(
    ("model", "target", "context", "most"),
    [
        ("gpt-oss-20b", "cpu", None, 6),
        ("qwen3-30b-a3b", "cpu", None, 6),
        ("qwen3-30b-a3b", "h200", 64, 6),
        ("qwen3-30b-a3b", "h200", None, 7),  # a relay merges attention's many shares
        ("deepseek-v3", "cpu", None, 10),
        ("deepseek-v3", "h200", None, 10),
        ("deepseek-v2-lite", "mi300x", None, 9),
    ],
)
def test_hand_offs_in_a_layer(model, target, context, most, tmp_path):
    blocks = 2 if target == "cpu" else None
    four, six = (schedule_of(cut(tmp_path, model, f"layers: {n}"), target, blocks, context, 1) for n in (4, 6))
    assert 2 * 6 <= six.handoffs - four.handoffs <= 2 * most


@pytest.mark.parametrize("target", ["h200", "mi300x"])
def test_only_the_chosen_experts_are_streamed_and_the_shared_one_covers_the_wait(target, tmp_path):
    spec = cut(tmp_path, "deepseek-v3", "layers: 1, first_k_dense_replace: 0")
    schedule = schedule_of(spec, target)
    segments, first = schedule.streams.segments, schedule.streams.streams[0].segments
    decoding = segments[: (first[1] - first[0]) // segments.itemsize]
    routed = (decoding["bytes"].astype(int) * decoding["pieces"])[decoding["experts"] > 0].sum()
    assert routed == pytest.approx(8 * 3 * 7168 * 2048 / 8 * (1 + 4 / 128), rel=0.01)
    instructions = [(phase.name, instruction) for phase in schedule.decode.phases for instruction in phase.instructions]
    order = [name for name, instruction in instructions if isinstance(instruction, MatMul | SignalRoute)]
    assert order[-7:-1] == ["router", "route", "s_gate, s_up", "e_gate, e_up", "s_down", "e_down"]
    assert schedule.blocking_collectives == 2 + 1
    wide = [phase.name for phase in schedule.decode.phases for node in phase.waits() if node.size == 7168]
    assert wide == ["s_gate, s_up", "e_gate, e_up", "lm_head"]


def test_the_verifier_wants_every_route_signalled():
    verify(good := schedule_of(CASES / "gpt_oss", "h200", 4))
    for change, cause in [
        (lambda instruction: (), "no producer"),
        (lambda instruction: (replace(instruction, number=7),), "in its turn"),
    ]:
        phases = [
            replace(
                phase,
                instructions=sum((change(s) if isinstance(s, SignalRoute) else (s,) for s in phase.instructions), ()),
            )
            for phase in good.decode.phases
        ]
        with pytest.raises(ScheduleFault, match=cause):
            verify(with_program(good, 0, phases=tuple(phases)))


@pytest.mark.parametrize("target", ["reference", "cpu", *(pytest.param(t, marks=emulated) for t in ("h200", "mi300x"))])
def test_topk_puts_the_lowest_index_first_among_equals_and_nan_last(target, tmp_path):
    spec = """
        params: {row: 3, few: 5, many: 1100, k: 4, j: 4, vocab: 24}
        decode: |
          _, a = topk(log(1.0 * (index(few) % 3 + index(row) - 2 + token)), few -> k)
          _, b = topk(floor((index(many) * (37 + index(row)) + token) % 101 / 50), many -> j)
          logits = exp(0.0 * token) * (a | b)[(row, k | j) -> vocab]
    """
    options = {"emulate": target not in ("reference", "cpu"), "blocks": 2}
    with kogc.load(write(tmp_path / "spec.yaml", spec), "random", target, **options) as engine:
        found = engine.logits([0]).reshape(3, 8)
    assert found[:, :4].tolist() == [[2, 0, 1, 3], [2, 1, 4, 0], [2, 1, 4, 0]]
    assert found[:, 4:].tolist() == [[j for j in range(1100) if j * (37 + i) % 101 == 100][:4] for i in range(3)]


@emulated
@pytest.mark.parametrize("target", ["h200", "mi300x"])
def test_topk_of_more_than_a_lane_holds(target, tmp_path):
    """The best crowd into a few lanes' runs, with ties, and are more than one sort gives."""
    spec = """
        params: {many: 900, few: 40, k: 29, j: 40, vocab: 69}
        decode: |
          _, a = topk(floor((index(many) + token) % 450 / 7), many -> k)
          _, b = topk(1.0 * ((index(few) * 7 + token) % 11), few -> j)
          logits = exp(0.0 * token) * (a | b)[k | j -> vocab]
    """
    with kogc.load(write(tmp_path / "spec.yaml", spec), "random", target, emulate=True, blocks=2) as engine:
        found = engine.logits([3])[0].tolist()
    assert found[:29] == sorted(range(900), key=lambda i: -((i + 3) % 450 // 7))[:29]
    assert found[29:] == sorted(range(40), key=lambda i: -((i * 7 + 3) % 11))


@emulated
@pytest.mark.parametrize("target", ["h200", "mi300x"])
def test_wide_latent_attention_in_teams(target, tmp_path):
    """Keys wider than a warp's load, and more heads than a block holds, over several chunks of the cache."""
    params = "layers: 1, vocab: 50, hidden: 32, ffn: 8, head: 6, nope: 8, dim: 8, latent: 512"
    spec, tokens = cut(tmp_path, "deepseek-v2-lite", params), list(range(7))
    chip = changed_target(tmp_path, target, attention_words=2000, attention_chunk=2, step_tokens=1)
    with (
        kogc.load(spec, "random", "reference") as reference,
        kogc.load(spec, "random", chip, emulate=True, blocks=5) as engine,
    ):
        assert_close(engine.logits(tokens), reference.logits(tokens), TOLERANCES["cpu"])


@emulated
def test_a_loader_that_waits_for_a_route_with_loads_in_hand_is_caught(tmp_path):
    engine = planted(
        tmp_path,
        CASES / "gpt_oss",
        changed_target(tmp_path, "mi300x", step_tokens=1),
        1,
        {"await-route": "const bool may_wait = true;"},
    )
    with engine, pytest.raises(kogc.KogcError, match=r"timed out.*for its weights"):
        engine.logits(golden(CASES / "gpt_oss")[0][:1])


@pytest.mark.parametrize("model", ["gpt-oss-20b", "deepseek-v3"])
def test_random_weights_spread_the_routing(model, tmp_path, monkeypatch):
    small = "layers: 4, vocab: 300, hidden: 256, ffn: 64, expert: 32, "
    spec = cut(tmp_path, model, small + ("kv: 1, group: 2" if "oss" in model else "head: 2, moe: 32"))
    picked, kind = set(), type(resolve(spec, "random").open_weights())
    tensor = kind.tensor
    monkeypatch.setattr(
        kind, "tensor", lambda self, w, index=None: (picked.add((w.tensors, index)), tensor(self, w, index))[1]
    )
    with kogc.load(spec, "random", "reference") as engine:
        assert np.isfinite(engine.logits(range(64))).all()
    assert len({index for names, index in picked if "layers.3.mlp.experts" in names[0]}) >= 28


def test_a_model_that_will_not_fit_is_refused_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "open_weights", lambda model: pytest.fail("the weights were fetched"))
    spec = cut(tmp_path, "gpt-oss-120b", "expert: 4000")
    with pytest.raises(kogc.KogcError, match=r"the weights take 1,9\d\d\.\d GB, but this machine has"):
        kogc.load(spec, tmp_path, "cpu")
