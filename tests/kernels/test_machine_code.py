"""What the real compilers make of the kernels. No emulator of the source could see these faults."""

import re
import shutil
import sys

import pytest
from inner_loops import compared
from machine_code import gcn, text_bytes

from kogc.compiler.kernels import compile_cached
from kogc.compiler.model import resolve, with_quantize
from kogc.compiler.pipeline import generate
from kogc.cost.prompts import Turn
from kogc.spec.spec import load_spec, shipped_specs
from kogc.target import load_target
from kogc.toolchain import compiled, toolchain_for
from tests.support.engines import changed_target, planting
from tests.support.inputs import write
from tests.support.machine_rules import amd_unrepeated_polls, assert_amd_rules, assert_nvidia_rules, loader_waits
from tests.support.paths import CASES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
MODELS = [name for name, path in shipped_specs().items() if load_spec(path).config.values]
EVERYWHERE = ["llama-3.2-1b", "qwen3-8b", "deepseek-v3"]
IN_CI = {("llama-3.2-1b", "h100"), ("llama-3.2-1b", "mi300x"), ("gpt-oss-120b", "h200"), ("gpt-oss-120b", "mi300x")}


def kernels(*targets):
    """Every model on the first target, and a few on the others, which share its headers."""
    pairs = [(model, target) for target in targets for model in (MODELS if target == targets[0] else EVERYWHERE)]
    return [pytest.param(*pair, marks=() if pair in IN_CI else pytest.mark.full) for pair in pairs]


def build(model, target):
    resolved = resolve(model, weights=False)
    return compile_cached(resolved, load_target(target, ranks=resolved.spec.tp), None)


@pytest.mark.parametrize(("model", "target"), kernels("h200", "h100", "b200"))
def test_nvidia(model, target):
    assert_nvidia_rules(*build(model, target))


@pytest.mark.parametrize(
    ("model", "quantize", "target"),
    [
        ("smollm2-135m", None, "rtx4090"),
        *(
            pytest.param(*model, target, marks=pytest.mark.full)
            for model in [("qwen3-8b", None), ("qwen3-8b", "fp8"), ("qwen3-30b-a3b", "int4"), ("gpt-oss-20b", None)]
            for target in ("a100", "l40s", "rtx4090", "rtx5090")
        ),
    ],
)
def test_smaller_nvidia_chips(model, quantize, target):
    resolved = with_quantize(resolve(model, weights=False), quantize)
    folder, manifest = compile_cached(resolved, load_target(target), None)
    assert_nvidia_rules(folder, manifest)
    assert manifest.most_drafts >= 2


@pytest.mark.parametrize(("model", "target"), kernels("mi300x", "mi355x"))
def test_amd(model, target):
    assert_amd_rules(*build(model, target))


@pytest.mark.full
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("target", "assert_rules"), [("h200", assert_nvidia_rules), ("mi300x", assert_amd_rules)])
def test_steps_of_four_tokens(target, assert_rules, model, tmp_path):
    """Narrower steps have other tiles, and often a whole operand in one panel."""
    folder, manifest = build(model, changed_target(tmp_path, target, step_tokens=4))
    assert manifest.step_tokens == 4
    assert_rules(folder, manifest)


@pytest.mark.full
@pytest.mark.parametrize("stored", ["zp4_g128", "zp8_g128", "nvfp4", "q4_k", "q5_k", "q6_k"])
@pytest.mark.parametrize("model", ["qwen3-8b", "qwen3-30b-a3b"])
@pytest.mark.parametrize(("target", "assert_rules"), [("h100", assert_nvidia_rules), ("mi300x", assert_amd_rules)])
def test_other_formats(target, assert_rules, model, stored, tmp_path):
    spec = write(tmp_path / "spec.yaml", f"""extends: {model}\nformats: {{"*_proj": '"{stored}"'}}""")
    assert_rules(*build(spec, target))


@pytest.mark.parametrize("target", ["h200", "mi300x"])
@pytest.mark.parametrize("model", ["gpt-oss-120b", pytest.param("deepseek-v3", marks=pytest.mark.full)])
def test_a_prompt_s_prediction_has_the_inner_loops_of_the_machine_code(model, target):
    loops = compared(model, target)
    assert len(loops) == 3
    for name, (modelled, counted) in loops.items():
        most = Turn(*map(max, zip(*counted, strict=True)))
        assert {turn.flops for turn in counted} == {modelled.flops}, name
        assert most == pytest.approx(modelled, rel=0.15), name


def test_a_deleted_spin_and_a_drained_queue_are_noticed():
    with planting({"poll-again": "break;", "load-weights": "if (position % 3) {}"}):
        source, manifest = generate(resolve("llama-3.2-1b", weights=False), load_target("mi300x"), {})
    code = gcn(compiled(source, manifest.target)["kernel.s"].read_text())
    assert amd_unrepeated_polls(code)
    assert set(loader_waits(code)) != {7}


@pytest.mark.full
def test_the_loaders_depth_follows_the_target(tmp_path):
    folder, _ = build("llama-3.2-1b", changed_target(tmp_path, "mi300x", flight_bytes=16 * 4096))
    assert set(loader_waits(gcn((folder / "kernel.s").read_text()))) == {15}


@pytest.mark.full
@pytest.mark.parametrize(("number", "case"), list(enumerate(sorted(path.name for path in CASES.iterdir()))))
def test_small_models_build_for_amd(number, case):
    """With few blocks, the compiler makes other choices of registers."""
    target = load_target("mi300x", blocks=2 + number % 2, ranks=1 if "v4" in case else 1 + number % 2)
    folder, _ = compile_cached(resolve(CASES / case), target, None)
    assert re.findall(r"\.private_segment_fixed_size: +(\d+)", (folder / "kernel.s").read_text()) == ["0", "0"]


@pytest.mark.full
@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_twice_the_layers_is_no_more_code(target, tmp_path):
    (deeper := tmp_path / "deeper.yaml").write_text("extends: llama-3.2-1b\nparams: {layers: 32}\n")
    usual, doubled = (
        text_bytes(folder / built.binary) for folder, built in (build(m, target) for m in ("llama-3.2-1b", deeper))
    )
    assert usual > 10_000
    assert doubled == pytest.approx(usual, rel=0.05)


@pytest.mark.full
@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_the_same_source_gives_the_same_machine_code(target, tmp_path):
    """Or no rule above would hold for the next build."""
    folder, built = build("llama-3.2-1b", target)
    shutil.copy(folder / built.source, tmp_path)
    toolchain_for(built.target).build(tmp_path, built.target)
    assert (tmp_path / built.binary).read_bytes() == (folder / built.binary).read_bytes()
