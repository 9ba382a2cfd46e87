"""The rules that a GPU kernel's machine code must keep."""

import re

import networkx as nx
from machine_code import cuda_tool, gcn, sass


def polls_outside_spins(code, poll, clock, progress):
    """A spin is a cycle that reads the clock, since it is bounded, and gets no further work done."""
    clocks = set(code.matching(clock))
    spinning = {i for loop in code.loops(avoiding=progress) if loop & clocks for i in loop}
    assert len(code.matching(poll)) >= 10
    return [code.instructions[i] for i in code.matching(poll) if i not in spinning]


def early_polls(folder, manifest):
    """Each is one early load of a packet, which a poll checks and repeats."""
    return len(re.findall(r"poll_early\(b, ", (folder / manifest.source).read_text()))


def amd_polls_outside_spins(code):
    return polls_outside_spins(code, r"global_load_dwordx2 .* sc1$", "s_memrealtime", r"ds_add|global_store_dwordx2")


def longest_batch(code):
    """The most polls that a wave can issue with no wait between them."""
    polls = set(code.matching(r"global_load_dwordx2 .* sc1$"))
    flow = code.flow.subgraph(set(code.flow) - set(code.matching(r"vmcnt|s_sleep")))
    return max(len(polls & {poll, *nx.descendants(flow, poll)}) for poll in polls)


def loader_waits(code):
    loops = [
        loop for loop in code.loops(avoiding="s_barrier") if loop & set(code.matching(r"global_load_dwordx4 .* nt$"))
    ]
    assert len(loops) == 1
    return [int(count) for loop in loops for i in loop for count in re.findall(r"vmcnt\((\d+)\)", code.instructions[i])]


def assert_nvidia_rules(folder, manifest):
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
    assert len(early) <= early_polls(folder, manifest)
    assert code.matching(r"MEMBAR.*(GPU|SYS)|CCTL\.IVALL") == []
    for access in ("LDG", "STG"):
        assert bool(code.matching(rf"{access}\.E\.64\.STRONG\.SYS")) == (manifest.tp > 1)


def assert_amd_rules(folder, manifest):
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
    waits = loader_waits(code)
    assert set(waits) == {depth - 1}
    assert len(waits) >= depth
    hidden = next(weight.shape[-1] for weight in manifest.weights if weight.name == "embed")
    assert longest_batch(code) >= min(hidden // 512, 8)
    assert len(amd_polls_outside_spins(code)) <= early_polls(folder, manifest)
    for access in ("load", "store"):
        assert bool(code.matching(rf"^global_{access}_dwordx2 .* sc0 sc1$")) == (manifest.tp > 1)
