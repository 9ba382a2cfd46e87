"""What the real compilers make of the kernels. No emulator of the source could see these faults."""

import re
import sys

import networkx as nx
import pytest
from machine_code import cuda_tool, gcn, sass, text_bytes
from support import CASES, changed_target

from kogc.compiler.kernels import compile_cached
from kogc.compiler.model import resolve
from kogc.spec.spec import load_spec, shipped_specs
from kogc.target import load_target
from kogc.toolchain import compiled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
MODELS = [name for name, path in shipped_specs().items() if load_spec(path).config.values]
EVERYWHERE = ["llama-3.2-1b", "qwen3-8b", "deepseek-v3"]
IN_CI = {("llama-3.2-1b", "h100"), ("llama-3.2-1b", "mi300x"), ("deepseek-v3", "h200"), ("gpt-oss-120b", "mi300x")}


def kernels(*targets):
    """Every model on the first target, and a few on the others, which share its headers."""
    pairs = [(model, target) for target in targets for model in (MODELS if target == targets[0] else EVERYWHERE)]
    return [pytest.param(*pair, marks=() if pair in IN_CI else pytest.mark.full) for pair in pairs]


def build(model, target):
    resolved = resolve(model, weights=False)
    return compile_cached(resolved, load_target(target, ranks=resolved.spec.tp), None)


def polls_outside_spins(code, poll, clock, progress):
    """A spin is a cycle that reads the clock, since it is bounded, and gets no further work done."""
    clocks = set(code.matching(clock))
    spinning = {i for loop in code.loops(avoiding=progress) if loop & clocks for i in loop}
    assert len(code.matching(poll)) >= 10
    return [code.instructions[i] for i in code.matching(poll) if i not in spinning]


def glances(folder, manifest):
    """Each is one early load of a packet, which a poll checks and repeats."""
    return len(re.findall(r"glance\(b, ", (folder / manifest.source).read_text()))


def amd_polls_outside_spins(code):
    return polls_outside_spins(code, r"global_load_dwordx2 .* sc1$", "s_memrealtime", r"ds_add|global_store_dwordx2")


def longest_batch(code):
    """The most polls that a wave can issue with no wait between them."""
    polls = set(code.matching(r"global_load_dwordx2 .* sc1$"))
    flow = code.flow.subgraph(set(code.flow) - set(code.matching(r"vmcnt|s_sleep")))
    return max(len(polls & {poll, *nx.descendants(flow, poll)}) for poll in polls)


def loader_waits(code, stages=2):
    """Wide steps and narrow ones each have a loop."""
    loops = [loop for loop in code.loops() if loop & set(code.matching(r"global_load_dwordx4 .* nt$"))]
    assert len(loops) == stages
    return [int(count) for loop in loops for i in loop for count in re.findall(r"vmcnt\((\d+)\)", code.instructions[i])]


@pytest.mark.parametrize(("model", "target"), kernels("h200", "h100", "b200"))
def test_nvidia(model, target):
    folder, manifest = build(model, target)
    usage = cuda_tool("cuobjdump", "-res-usage", folder / "kernel.cubin")
    assert re.findall(r"Function (\w+)", usage) == ["kog_decode"]
    assert re.search(r"STACK:0 .*LOCAL:0 ", usage)
    code = sass(folder / "kernel.cubin")
    assert code.matching(r"\b(STL|LDL|CALL)\b") == []
    assert code.matching(r"\bUBLKCP\b")
    assert code.matching(r"\bHMMA\.16816\.F32\.BF16")
    assert bool(code.matching(r"F2FP\.F16\.E4M3")) == any(each.layout.format == "fp8" for each in manifest.products)
    assert code.matching(r"\bLDG\.E\.128")
    early = polls_outside_spins(code, r"LDG\.E\.64\.STRONG\.(GPU|SYS)", "GLOBALTIMER", r"\bBAR\b|STG\.E\.64")
    assert len(early) <= glances(folder, manifest)
    assert code.matching(r"MEMBAR.*(GPU|SYS)|CCTL\.IVALL") == []
    for access in ("LDG", "STG"):
        assert bool(code.matching(rf"{access}\.E\.64\.STRONG\.SYS")) == (manifest.tp > 1)


@pytest.mark.parametrize(("model", "target"), kernels("mi300x", "mi355x"))
def test_amd(model, target):
    folder, manifest = build(model, target)
    assembly = (folder / "kernel.s").read_text()
    assert re.findall(r"\.amdhsa_kernel (\w+)", assembly) == ["kog_decode"]
    for field in ("private_segment_fixed_size", "sgpr_spill_count", "vgpr_spill_count"):
        assert re.findall(rf"\.{field}: +(\d+)", assembly) == ["0"], field
    assert re.findall(r"\.group_segment_fixed_size: +(\d+)", assembly) == [str(manifest.sizes.shared)]
    code = gcn(assembly)
    assert code.matching(r"^(flat_|scratch_|buffer_wbl2|buffer_inv|s_swappc|s_setpc)") == []
    assert code.matching(r"^v_mfma_f32_16x16x16_bf16")
    assert code.matching(r"_dpp .*row_mirror")
    assert code.matching(r"^global_store_dwordx2 .* sc1$")
    depth = manifest.target.flight_bytes // manifest.target.slot_bytes
    waits = loader_waits(code, stages := 1 + (manifest.step_tokens > 1))
    assert set(waits) == {depth - 1}
    assert len(waits) >= depth * stages
    assert longest_batch(code) >= min(manifest.config["hidden_size"] // 512, 8)
    assert len(amd_polls_outside_spins(code)) <= glances(folder, manifest)
    for access in ("load", "store"):
        assert bool(code.matching(rf"^global_{access}_dwordx2 .* sc0 sc1$")) == (manifest.tp > 1)


def test_a_deleted_spin_and_a_drained_queue_are_noticed():
    folder, manifest = build("llama-3.2-1b", "mi300x")
    source = (folder / "kernel.hip").read_text()
    source = source.replace(
        "if (late == BATCH || !b.keep_waiting(patience, word(first + late * THREADS))) break;", "break;"
    )
    source = source.replace("      held[i] = load_once(", "      if (position % 3) held[i] = load_once(")
    code = gcn(compiled(source.encode(), manifest.target)["kernel.s"].read_text())
    assert amd_polls_outside_spins(code)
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
    assert re.findall(r"\.private_segment_fixed_size: +(\d+)", (folder / "kernel.s").read_text()) == ["0"]


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_twice_the_layers_is_no_more_code(target, tmp_path):
    (deeper := tmp_path / "deeper.yaml").write_text("extends: llama-3.2-1b\nparams: {layers: 32}\n")
    usual, doubled = (
        text_bytes(folder / built.binary) for folder, built in (build(m, target) for m in ("llama-3.2-1b", deeper))
    )
    assert usual > 10_000
    assert doubled == pytest.approx(usual, rel=0.05)
