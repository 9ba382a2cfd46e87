"""What the scheduler makes of the shipped models, and what the emitter makes of that."""

import re

import pytest

import kogc
from kogc.codegen.kernel import emit_kernel
from kogc.codegen.phase import emit_phase
from kogc.codegen.symbols import Tables
from kogc.ir.instructions import MatMul, published
from kogc.spec.spec import shipped_specs
from kogc.verify.schedule import verify
from tests.support.accuracy import TOLERANCES, assert_close
from tests.support.engines import schedule_of
from tests.support.inputs import logits, write
from tests.support.paths import ROOT


def test_a_dense_layer_has_five_hand_offs_and_publishes_no_norm():
    schedule = schedule_of("smollm2-135m", blocks=2)
    assert schedule.handoffs == 5 * 30 + 1
    sent = [
        node.size
        for phase in schedule.decode.phases
        if phase.layer == 3
        for instruction in phase.instructions
        for node in published(instruction)
    ]
    assert sent == [192, 192, 576, 2 * 576, 2 * 9, 576, 1536, 576]


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("model", ["llama-3.2-1b", "qwen3-8b"])
def test_full_size_models_fit_and_are_assigned_evenly(model, target):
    schedule = schedule_of(model, target)
    verify(schedule)
    for phase in schedule.decode.phases:
        for instruction in (instruction for instruction in phase.instructions if isinstance(instruction, MatMul)):
            rows = [sum(task.rows[row_set].length for _, row_set in instruction.dots) for task in phase.partition.tasks]
            assert len(rows) == schedule.target.blocks
            assert max(rows) - min(rows) <= 2


def test_code_does_not_grow_with_depth(tmp_path):
    def phases(layers):
        (spec := tmp_path / "deep.yaml").write_text(f"extends: smollm2-135m\nparams: {{layers: {layers}}}\n")
        return re.findall(r"void decode_.*?\n}\n", emit_kernel(schedule_of(spec, blocks=2)), re.DOTALL)

    assert len(phases(3)) == 9
    assert phases(3) == phases(40)


BY_LAYER = """
params: {{vocab: 20, hidden: 16, ffn: 8, layers: {layers}}}
weights:
  embed: embed [vocab, hidden]
  own: own [vocab, layers, hidden]
  up: "{{layer}}.up [ffn] <- [hidden]"
  down: "{{layer}}.down [hidden] <- [ffn]"
  out: out [vocab] <- [hidden]
decode: |
  x = embed[token]
  for layer in layers:
    x = down @ tanh(up @ x) + own[token][layers=layer]
  logits = out @ x
"""


def test_layers_that_each_take_their_own_part_of_a_table_share_their_code(tmp_path):
    specs = [write(tmp_path / f"{layers}.yaml", BY_LAYER.format(layers=layers)) for layers in (4, 9)]
    short, deep = (emit_kernel(schedule_of(spec, blocks=2, context=8)).count("KOG_PHASE void") for spec in specs)
    assert short == deep
    with kogc.load(specs[1], "random", "cpu", blocks=2, context=8) as engine:
        assert_close(engine.logits((1, 5, 3, 0)), logits(specs[1], checkpoint="random", context=8), TOLERANCES["cpu"])


def test_every_target_gets_the_same_phase_code(monkeypatch):
    """Apart from sizes, and how a GPU's threads share the work. One grid and a short context leave no other choices."""
    monkeypatch.setattr("kogc.schedule.drafts._Drafter._loads", lambda *_: None)
    monkeypatch.setattr("kogc.codegen.instructions.has_thread_for_each_row", lambda *_: False)
    monkeypatch.setattr("kogc.codegen.loops.Loops._strided", lambda _, counter, count, body: (counter, count, *body))
    monkeypatch.setattr("kogc.schedule.teams._fitted", lambda *_: None)
    monkeypatch.setattr("kogc.schedule.tokens._spread", lambda *_: None)
    monkeypatch.setattr("kogc.schedule.tokens._takers", lambda *_: 1)
    monkeypatch.setattr("kogc.cost.choices._MOST_COPIED_BYTES", 0)

    def phases(target):
        schedule = schedule_of("smollm2-135m", target, blocks=132, context=16)
        tables = Tables(schedule.target.blocks)
        each = ((program, phase) for program in schedule.programs for phase in program.phases[:-2])
        functions = [emit_phase(schedule, program, phase, tables).function for program, phase in each]
        return re.sub(r"\d+", "N", repr(functions))

    assert phases("cpu") == phases("h100") == phases("mi300x")


def test_the_compiler_names_no_model():
    families = "|".join(re.match(r"[a-z]+", name)[0] for name in shipped_specs())
    files = [path for folder in ("kogc", "templates", "targets") for path in (ROOT / folder).rglob("*.*")]
    files = [path for path in files if path.name != "torch_baseline.py"]  # a peer, written for one family
    others = r'(?i)graphi|gptq|llama\.cpp|\("gpt2", "llama"\)|kind == "(llama|gpt2)"'  # tools, and GGUF's tokenizers
    texts = {path: re.sub(others, "", path.read_text()) for path in files if path.suffix != ".pyc"}
    assert [path for path, text in texts.items() if re.search(families, text, re.IGNORECASE)] == []


HOSTILE = r"""
params: {vocab: 8, int: 4}
weights:
  "float, __LINE__": '"*/;abort();#{a,b}\ [vocab] <- [int]'
  b: 'x"\n#error??/ [vocab, int]'
decode: |
  task = b[token]  # */ abort(); \
  M_PI = float @ task  # ??/
  phase = __LINE__ @ task  # LINE_SEPARATOR#error injected
  logits = M_PI * phase + phase  # {{ 7 * 7 }} {% raw %}
""".replace("LINE_SEPARATOR", "\u202e\t")


def test_no_text_of_a_spec_becomes_code(tmp_path):
    (spec := tmp_path / "a\n#error injected\\.yaml").write_text(HOSTILE, encoding="utf-8")
    source = emit_kernel(schedule_of(spec, blocks=2))
    model = source[source.index("the model's tables") :]
    code = re.sub(r"//.*", "", model)
    assert "abort" in model
    assert "{{ 7 * 7 }}" in model
    assert not re.search(r"abort|#error|M_PI|__LINE__", code)
    assert not re.search(r"\\|\?\?/|[^ -~\n]", model)
    with kogc.load(spec, "random", blocks=2) as engine, kogc.load(spec, "random", "reference") as reference:
        assert engine.logits([1, 2]) == pytest.approx(reference.logits([1, 2]), abs=1e-4)


def test_the_manuals_example_compiles(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "language.md").read_text(), re.DOTALL)[1]
    (spec := tmp_path / "tiny.yaml").write_text(example)
    verify(schedule := schedule_of(spec, blocks=2))
    assert schedule.handoffs == 7
