"""Each pass by itself, the check that follows it, and `--dump-ir`."""

import re
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest

from kogc.base.errors import ScheduleFault
from kogc.compiler.model import resolve
from kogc.ir.text import graph_text
from kogc.passes import handoffs, order
from kogc.passes.order import PASSES, Pass, Settings, run_passes
from kogc.target import load_target
from tests.support.engines import schedule_of
from tests.support.inputs import cli, cli_refusal, write
from tests.support.paths import CASES, ROOT

COMPILE = ("compile", CASES / "llama", "--target", "cpu", "--blocks", 2)


def around(name, model, target="h200", tp=1):
    """The text of the graph before a pass, and after it."""
    model, graphs = resolve(model, weights=False), {}
    run_passes(model.graph, Settings(model.weight_formats({}), load_target(target, ranks=tp)), graphs.__setitem__)
    names = list(graphs)
    return graph_text(graphs[names[names.index(name) - 1]]), graph_text(graphs[name])


def around_rule(rule, model, tp=1):
    """The same for one of the rules that decide hand-offs."""
    texts = []

    def watched(graph, target):
        texts.extend(map(graph_text, (graph, made := rule(graph, target))))
        return made

    with mock.patch.object(handoffs, "RULES", [watched if each is rule else each for each in handoffs.RULES]):
        around("decide-hand-offs", model, tp=tp)
    return texts


def ops(text):
    return Counter(re.findall(r" = (\w+)\(", text))


def cut(folder, model, params="layers: 2"):
    return write(folder / "cut.yaml", f"extends: {model}\nparams: {{{params}}}\n")


def test_the_sum_over_experts_moves_into_their_last_matrix(tmp_path):
    before, after = (
        re.search(r"down: float\[(.*?)\].* over=\[(.*?)\]", text).groups()
        for text in around("fold-experts", cut(tmp_path, "qwen3-30b-a3b"))
    )
    assert before == ("chosen=8, hidden=2048", "moe=768")
    assert after == ("hidden=2048", "chosen=8, moe=768")


@pytest.mark.parametrize(("tp", "exchanges"), [(1, 0), (4, 4)])
def test_ranks_take_a_share_of_each_matrix_and_exchange_twice_a_layer(tmp_path, tp, exchanges):
    before, after = around("split-over-ranks", cut(tmp_path, "llama-3.2-1b"), tp=tp)
    assert (ops(before)["exchange"], ops(after)["exchange"]) == (0, exchanges)
    assert re.search(rf"gate: float\[ffn(/4)?={8192 // tp}\]", after)


def test_attention_is_split_along_its_cache_and_merged(tmp_path):
    before, after = around_rule(handoffs.split_attention, cut(tmp_path, "llama-3.2-1b"))
    assert ("#split" in before, "#split" in after) == (False, True)
    assert ops(after)["logsumexp"] == ops(after)["attend"] == 2


def test_a_large_state_gets_owners(tmp_path):
    before, after = around_rule(handoffs.relay_states, cut(tmp_path, "qwen3-coder-next", "layers: 1"))
    assert ops(after)["relay"] > ops(before)["relay"] == 0
    assert ops(after)["store"] == ops(before)["store"] > 0


def test_a_narrow_exchange_is_read_directly_and_a_wide_one_is_not(tmp_path):
    for hidden, is_direct in ((256, True), (16384, False)):
        spec = cut(tmp_path, "llama-3.2-1b", f"layers: 2, hidden: {hidden}, dim: 64")
        before, after = around_rule(handoffs.read_directly, spec, tp=2)
        assert (before != after) == is_direct


def test_a_residual_of_several_streams_gets_owners_and_a_plain_one_needs_none(tmp_path):
    before, after = around_rule(handoffs.relay_carried, CASES / "deepseek_v4")
    assert ops(after)["relay"] > ops(before)["relay"]
    before, after = around_rule(handoffs.relay_carried, cut(tmp_path, "llama-3.2-1b"))
    assert before == after


def test_one_pass_adds_every_relay(tmp_path):
    before, after = around("decide-hand-offs", spec := cut(tmp_path, "gpt-oss-120b"), tp=8)
    assert ops(after)["relay"] > ops(before)["relay"] == 0
    assert graph_text(schedule_of(spec, "h200", tp=8).graph) == after
    sources = {path: path.read_text().replace("case ops.Relay(", "") for path in (ROOT / "kogc").rglob("*.py")}
    makers = {path.parent for path, text in sources.items() if "ops.Relay(" in text}
    assert makers - {ROOT / "kogc" / "codegen", ROOT / "kogc" / "ir"} == {ROOT / "kogc" / "passes" / "handoffs"}


def test_tiny_reductions_become_one_op():
    before, after = map(ops, around("fuse-chains", CASES / "deepseek_v4"))
    assert before["sum"] - after["sum"] >= 3 * after["chain"] > before["chain"] == 0


def test_each_norm_before_a_matrix_applies_its_gains_first(tmp_path):
    before, after = map(ops, around("regroup-norms", cut(tmp_path, "llama-3.2-1b")))
    assert (before["gain"], after["gain"]) == (0, 5)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda graph: replace(graph, nodes=graph.nodes[1:]), "stands at place 0"),
        (lambda graph: replace(graph, nodes=(replace(graph.nodes[0]), *graph.nodes[1:])), "does not come before"),
        (lambda graph: replace(graph, nodes=graph.nodes[:-1]), "logits are not in the graph"),
    ],
)
def test_a_faulty_pass_is_named_and_leaves_its_dump(tmp_path, monkeypatch, spoil, cause):
    monkeypatch.setattr(order, "PASSES", (*PASSES[:2], Pass("faulty", lambda graph, _: spoil(graph)), *PASSES[2:]))
    model = resolve(CASES / "llama")
    with pytest.raises(ScheduleFault, match=f"after the pass `faulty`, .*{cause}"):
        run_passes(model.graph, Settings(model.weight_formats({}), load_target("cpu")))
    cli_refusal(*COMPILE, "-o", tmp_path / "out", "--dump-ir", tmp_path)
    assert max(tmp_path.iterdir()).name == "03-faulty.txt"


def test_the_dump_has_a_file_for_each_pass_even_from_a_filled_cache(tmp_path):
    for folder in ("first", "second", "second"):
        assert cli(*COMPILE, "-o", tmp_path / "out", "--dump-ir", tmp_path / folder).exit_code == 0
    files = sorted((tmp_path / "second").iterdir())
    assert [file.stem[3:] for file in files] == [
        "frontend", *(each.name for each in PASSES), "schedule", "kernel"
    ]  # fmt: skip
    assert all(file.read_bytes() == (tmp_path / "first" / file.name).read_bytes() for file in files)
    assert re.search(r"wq: float\[.*\] = dot\(%\d+, model.layers.0.self_attn.q_proj.weight", files[0].read_text())
    assert "layer 1: attention" in files[-2].read_text()
    assert files[-1].read_bytes().endswith((tmp_path / "out" / "kernel.cpp").read_bytes())


def test_the_dump_keeps_a_users_file(tmp_path):
    mine = write(tmp_path / "00-frontend.txt", "mine")
    assert "will not be overwritten" in cli_refusal(*COMPILE, "-o", tmp_path / "out", "--dump-ir", tmp_path)
    assert mine.read_text() == "mine"
