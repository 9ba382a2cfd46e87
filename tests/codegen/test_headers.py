"""The device headers are ordinary C++, and a kernel has only what it needs of them."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from kogc.abi import structs
from kogc.codegen.config import kernel_constants, program_types
from kogc.codegen.headers import declared_by, search_path
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import generate
from kogc.formats import SCALED
from kogc.target import load_target
from kogc.toolchain import cpu
from kogc.toolchain.process import llvm
from tests.support.engines import emulated, schedule_of
from tests.support.paths import CASES, ROOT

TARGETS = ["cpu", "h100", "mi300x"]


def check_syntax(target, *arguments):
    """A GPU's headers are read on top of the emulator's base.h."""
    on_gpu = [*llvm("clang"), "-include", f"targets/emulator/{target.vendor}.h"]
    command = [
        *(cpu.compiler() if target.vendor == "cpu" else on_gpu),
        "-x",
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        "-w",
    ]
    command += [f"-I{folder}" for folder in search_path(target)]
    result = subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@emulated
@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", TARGETS)
def test_each_header_compiles_alone(name, traced):
    target = load_target(name)
    folders = [ROOT / folder / own for folder in search_path(target) for own in ("", "formats", "prompt")]
    headers = [path for folder in folders for path in folder.glob("*.h")]
    assert len(headers) > 25
    check_syntax(target, *["-DKOG_TRACED"] * traced, *headers)


@pytest.mark.parametrize("name", TARGETS)
def test_the_example_config_has_every_constant(name):
    schedule = schedule_of(CASES / "llama", name, 2)
    example = (ROOT / "targets" / schedule.target.vendor / "config.h").read_text()
    assert re.findall(r"(?m)^constexpr int (\w+)", example) == list(kernel_constants(schedule))
    assert re.sub(r"\d+", "", "\n".join(program_types(schedule))) in re.sub(r"\d+", "", example)


@emulated
def test_the_host_lays_out_each_struct_as_the_compiler_does(tmp_path):
    lines = ['#include "abi.h"']
    kinds = {"Fault": structs.FAULT, "Record": structs.RECORD, "Segment": structs.SEGMENT, "Sequence": structs.SEQUENCE}
    kinds |= {"Outcome": structs.OUTCOME, "RowPlace": structs.ROW_PLACE}
    kinds |= {kind.__name__: np.dtype(kind) for kind in (structs.Launch, structs.Stream)}
    for name, kind in kinds.items():
        lines += [f"static_assert(sizeof(kog::{name}) == {kind.itemsize});"]
        for member, (own, offset) in kind.fields.items():
            lines += [f"static_assert(__builtin_offsetof(kog::{name}, {member}) == {offset});"]
            lines += [f"static_assert(sizeof(kog::{name}::{member}) == {own.itemsize});"]
    (source := tmp_path / "layout.cpp").write_text("\n".join(lines))
    check_syntax(load_target("cpu"), source)


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("template <class T, int N = 1>\nKOG_DEVICE Span<N, T> span(const T* x) { return {f(x)}; }", ["span"]),
        ("template <>\nKOG_DEVICE u64 load<Scope::DEVICE>(const u64* word);", ["load"]),
        ("template <int N>\nstruct Tile<f32, N> : Base<N> { int x = 1; };", ["Tile"]),
        ("struct alignas(16) Quad { u32 word[4]; };", ["Quad"]),
        ("constexpr u32 A = f(1), B = A == 2;", ["A", "B"]),
        ("typedef float Four __attribute__((vector_size(16)));", ["Four"]),
        ("using f32 = float;", ["f32"]),
        ("KOG_KERNEL(THREADS) void kog_decode(Launch launch) {}", ["kog_decode"]),
        ("#define KOG_TWICE(...) x", ["KOG_TWICE"]),
        ("static_assert(f(A), );", []),
    ],
)
def test_the_names_that_a_declaration_gives(code, names):
    assert declared_by(code) == names


def source_of(case, target, **changes):
    model = resolve(CASES / case)
    return generate(model, replace(load_target(target, 2), **changes), model.stored_formats(model.open_weights()))[0]


@pytest.mark.parametrize("target", TARGETS)
def test_a_kernel_has_only_the_code_that_it_uses(target):
    dense, v4 = (source_of(case, target).decode() for case in ("llama", "deepseek_v4"))
    for used in (
        "struct MXFP4",
        "struct FP8",
        "void search(",
        "pick_rows(",
        "void load_state(",
        "top_k(",
        "by_lane(",
        "void dispatch(",
    ):
        assert (used in dense, used in v4) == (False, True), used
    assert not re.search(r'#include "|#pragma once|KOG_(CPU|AMD|NVIDIA)|// fault:|float erf\(|struct int4', dense + v4)
    assert b"multi_token_" not in source_of("llama", target, step_tokens=1)


def test_every_format_has_its_header():
    for facts in SCALED.values():
        assert re.search(rf"(struct|using) {facts.in_kernel} ", (ROOT / "templates" / facts.header).read_text())


@pytest.mark.parametrize("path", sorted(ROOT.glob("generated/*/kernel.*")), ids=lambda path: path.parent.name)
def test_a_checked_in_kernel_has_short_lines_and_a_true_table_of_contents(path):
    lines = path.read_text().splitlines()
    assert max(map(len, lines)) <= 160
    contents = re.findall(r"^// +(\d+)  (.+)", "\n".join(lines[: lines.index("")]), re.MULTILINE)
    assert len(contents) > 20
    assert [lines[int(number) - 1] for number, _ in contents] == [f"// ---- {title}" for _, title in contents]
