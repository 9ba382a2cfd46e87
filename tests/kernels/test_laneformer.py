"""Laneformer's options, and Delayed Tensor Parallelism in the full-size model's schedule and in the emulator."""

import json

import ml_dtypes  # noqa: F401  (lets safetensors read bf16)
import numpy as np
import pytest
from safetensors.numpy import load_file

import kogc
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import generate
from kogc.ir import ops
from kogc.ir.instructions import MatMul, awaited, published
from kogc.target import load_target
from tests.support import lanes
from tests.support.accuracy import TOLERANCES, assert_close, golden
from tests.support.engines import emulated, schedule_of
from tests.support.paths import CASES

MODEL = CASES / "laneformer"
RELEASED = json.loads((MODEL / "config.json").read_text())
SMALL = RELEASED | {
    "num_hidden_layers": 3, "broadcast_delay": 1, "num_lanes": 4, "num_attention_heads": 16, "num_key_value_heads": 8,
    "head_dim": 6, "hidden_size": 22, "intermediate_size": 44, "vocab_size": 52, "swa_layers": [1], "dtype": "float16",
}  # fmt: skip
SCALED = {"scaling_factor": 4, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 16}
# Each with the tp at which the default tests run it.
OPTIONS = {
    "early, lane head": (2, {"use_early_comm": True, "lm_head_type": "lane", "replicated_rmsn_scale": False}),
    "quiet attention, mean": (3, {"use_attention_comm": False, "lm_head_type": "replicate", "rope_scaling": SCALED}),
    "quiet ffn, sum": (
        4,
        {"use_mlp_comm": False, "lm_head_type": "replicate", "pre_norm_lane_agg": True, "replicated_rmsn_scale": False},
    ),
    "no delay": (8, {"broadcast_delay": 0}),
}


def test_the_numpy_model_gives_the_released_logits():
    tokens, expected = golden(MODEL)
    found = lanes.logits(RELEASED, load_file(MODEL / "model.safetensors"), tokens)
    assert_close(found.astype(np.float32), expected, TOLERANCES["reference"])


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        pytest.param(name, tp, marks=() if tp == usual else pytest.mark.full)
        for name, (usual, _) in OPTIONS.items()
        for tp in (1, 2, 3, 4, 8)
    ],
)
def test_options(name, tp, tmp_path):
    config, tokens = SMALL | OPTIONS[name][1], list(range(3, 43, 2))
    expected = lanes.logits(config, lanes.write_checkpoint(tmp_path, config), tokens)
    for target in ("reference", "cpu"):
        with kogc.load(tmp_path, target=target, tp=tp, blocks=2) as engine:
            assert_close(engine.logits(tokens), expected, TOLERANCES[target])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_early_comm": None}, "use_early_comm"),
        ({"lm_head_type": "tied"}, "unknown kind of head"),
        ({"pre_norm_lane_agg": True}, "pre_norm_lane_agg"),
        ({"num_lanes": 3}, "num_lanes"),
        ({"broadcast_delay": -1}, "broadcast_delay"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(changes, cause, tmp_path):
    config = {key: value for key, value in (RELEASED | changes).items() if value is not None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(kogc.KogcError, match=cause):
        schedule_of(tmp_path / "config.json")


def test_a_checkpoint_decides_the_inferred_values(tmp_path):
    (tmp_path / "config.json").write_text('{"use_early_comm": true}')
    early = resolve("laneformer-2b", tmp_path, weights=False)
    assert generate(early, load_target("cpu", 2, 8), {})[1].blocking_collectives_per_token == 5


@pytest.mark.parametrize("changes", [{}, {"sliding_window": None}, OPTIONS["early, lane head"][1]])
def test_the_model_spec_runs_a_checkpoint_as_its_own_config_says(changes, tmp_path):
    config, tokens = SMALL | {"norm_eps": 0.1, "rope_theta": 50} | changes, list(range(3, 43, 2))
    tensors = lanes.write_checkpoint(tmp_path, config)
    assert tensors["model.layers.0.attention.wo.weight"].ndim == 3
    expected = lanes.logits(config | {"sliding_window": config["sliding_window"] or len(tokens)}, tensors, tokens)
    with kogc.load("laneformer-2b", tmp_path, "reference") as engine:
        assert_close(engine.logits(tokens), expected, TOLERANCES["reference"])


@pytest.fixture(scope="module", params=["h200", "mi300x"])
def full_size(request):
    return schedule_of("laneformer-2b", request.param)


def test_the_full_size_model_blocks_only_to_choose_the_token():
    _, built = generate(resolve("laneformer-2b", weights=False), load_target("cpu", 2, 8), {})
    assert built.parameters == 2_320_069_632
    assert (built.delayed_collectives_per_token, built.blocking_collectives_per_token) == (26, 1)


def test_four_sub_blocks_lie_between_each_send_and_its_wait(full_size):
    streamed, sent, gaps = [], {}, []
    for phase in full_size.decode.phases:
        for instruction in phase.instructions:
            gaps += [streamed[sent[node] :] for node in awaited(instruction) if isinstance(node.op, ops.Exchange)]
            streamed += [phase.name] if isinstance(instruction, MatMul) else []
            sent |= dict.fromkeys(published(instruction), len(streamed))
    attention, ffn = ["wk, wv, wq", "wo"], ["gate, up", "down"]
    assert gaps == [(ffn + attention) * 2, (attention + ffn) * 2] * 13


def test_no_block_streams_much_more_than_its_share(full_size):
    target, whole = full_size.target, resolve("laneformer-2b", weights=False).graph
    for phase in full_size.decode.phases:
        for instruction in (instruction for instruction in phase.instructions if isinstance(instruction, MatMul)):
            streamed = np.zeros(target.blocks)
            for task in phase.partition.tasks:
                rows = sum(task.rows[row_set].length for _, row_set in instruction.dots)
                streamed[task.block] += instruction.layout.substream_bytes(rows)
            even = sum(2 * whole.weights[dot.op.weight].size for dot, _ in instruction.dots) / (8 * target.blocks)
            tile = instruction.layout.substream_bytes(16)  # which the matrix units take as quickly as over half of it
            rounded = tile if tile < 2 * even and tile <= target.ring_bytes else 0
            assert streamed.max() <= max(1.1 * even, even + 2 * instruction.layout.columns, rounded), phase.title


@pytest.mark.full
def test_the_full_size_model_runs_on_a_cpu():
    with kogc.load("laneformer-2b", "random", "cpu", context=64) as engine:
        logits = engine.logits([1, 5])
        assert np.isfinite(logits).all()
        assert next(engine.generate([1, 5])) == logits[1].argmax()


@emulated
@pytest.mark.parametrize("target", ["h200", pytest.param("mi300x", marks=pytest.mark.full)])
def test_a_rank_keeps_working_while_its_peers_packets_are_held_back(target):
    def held(model, tp):
        """How often the node came to a standstill in a step, and how many sends each rank had made by the first."""
        tokens, expected = golden(model)
        with kogc.load(model, target=target, tp=tp, blocks=2, emulate=True) as engine:
            links = engine._backend.device.emulator.links
            links.hold = True
            assert_close(engine.logits(tokens[:1]), expected[:1], TOLERANCES["gpu"])
        hidden = json.loads((model / "config.json").read_text())["hidden_size"]
        return links.stalls, links.held_at_first_stall / (tp * (tp - 1) * hidden)

    assert held(MODEL, 8) == (8 / 4 + 1, 4)
    assert held(CASES / "llama", 4) == (2 * 2 + 1, 1)
