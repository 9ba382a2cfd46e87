"""On a GPU, what a phase reads from global memory is in flight together: its polls, and its short tables."""

import re

import numpy as np
import pytest

import kogc
from kogc.codegen.kernel import emit_kernel
from kogc.ir.instructions import Compute, Receive, ReceiveRows, Sync
from kogc.verify.schedule import verify
from tests.support.accuracy import TOLERANCES, assert_close, assert_same_bits_at_any_width
from tests.support.engines import chunked, emulated, schedule_of
from tests.support.inputs import write

# `shift` is in the operand of a matrix and in its epilogue. `decay` feeds a function, `level` is one number, `rows` is
# in a key, and `long` has more elements than a block has threads.
SPEC = """
params: {eps: 1e-5, vocab: 40, hidden: 96, head: 2, dim: 8, ffn: 600, one: 1, window: 64}
shard: [head]
weights:
  embed: embed [vocab, hidden]
  first, second: "{first,second} [hidden] <- [hidden']"
  shift, decay: "{shift,decay} [hidden]"
  level: level [one]
  rows: rows [head, dim]
  spread, query: "{spread,query} [head, dim] <- [hidden]"
  gather: gather [hidden] <- [head, dim]
  up: up [ffn] <- [hidden]
  long: long [ffn]
  down: down [hidden] <- [ffn]
  out: out [vocab] <- [hidden]
state:
  K, V: cache [window, head, dim]
decode: |
  x = first @ embed[token][hidden -> hidden']
  x = second @ ((softmax(x, hidden) + shift) * exp(decay))[hidden -> hidden'] + shift
  y = spread @ (softmax(x, hidden) * level[one=0] * 40)
  K.append(softmax(y, dim) * (1 + rows))
  V.append(y)
  x += gather @ attend(softmax(query @ x, dim), K, V, over=dim)
  x += down @ (softmax(up @ x, ffn) * long)
  logits = out @ x
"""


def cut(folder, model, layers):
    return write(folder / "cut.yaml", f"extends: {model}\nparams: {{layers: {layers}}}\n")


def tables(phase):
    return [each for each in phase.instructions if isinstance(each, Compute) and each.is_table]


@pytest.mark.parametrize("target", ["h200", "mi300x"])
@pytest.mark.parametrize(
    ("model", "expected"), [("gpt-oss-120b", {"wo", "relay", "route"}), ("qwen3-8b", {"attention"})]
)
def test_sinks_biases_and_gains_take_no_barrier_of_their_own(model, expected, target, tmp_path):
    phases = schedule_of(cut(tmp_path, model, 2), target).decode.phases
    assert {phase.name for phase in phases if tables(phase)} == expected
    for phase in filter(tables, phases):
        before = phase.instructions[: phase.instructions.index(Sync())]
        assert isinstance(before[0], Receive | ReceiveRows)
        assert set(tables(phase)) <= set(before)


def test_a_cpu_reads_tables_in_place(tmp_path):
    assert not any(map(tables, schedule_of(cut(tmp_path, "gpt-oss-120b", 2), "cpu", 2).decode.phases))


def test_a_relay_asks_for_its_sinks_its_weights_and_its_shares_before_it_waits(tmp_path):
    source = emit_kernel(schedule_of(cut(tmp_path, "gpt-oss-120b", 2), "mi300x"))
    body = re.search(r"void decode_relay\(.*?\n}", source, re.DOTALL)[0]
    steps = re.findall(r"\b(load_table|receive|span|store|sync)[<(]", body)
    assert steps[:6] == ["load_table", "receive", "span", "span", "store", "sync"]


def test_a_table_in_both_a_query_and_a_key_lets_attention_be_spread(tmp_path):
    shared = SPEC.replace("softmax(query @ x, dim)", "softmax(query @ x, dim) * rows")
    _, several = schedule_of(write(tmp_path / "spec.yaml", shared), "h200", context=64).programs
    assert [phase.spread for phase in several.phases if phase.name == "attention"] == [True]


@emulated
@pytest.mark.parametrize(("target", "tp"), [("h200", 2), ("mi300x", 1)])
def test_tables_give_the_references_logits(target, tp, tmp_path):
    spec, tokens = write(tmp_path / "spec.yaml", SPEC), np.random.default_rng(0).integers(40, size=8).tolist()
    verify(schedule := schedule_of(spec, target, 2, 64, tp))
    assert sorted(each.node.size for phase in schedule.decode.phases for each in tables(phase)) == [1, 16, 96, 96]
    with kogc.load(spec, "random", "reference", context=64) as reference:
        expected = reference.logits(tokens)
    with kogc.load(spec, "random", target, tp=tp, blocks=2, context=64, emulate=True) as engine, chunked(0):
        assert_close(assert_same_bits_at_any_width(engine, tokens), expected, TOLERANCES["cpu"])
