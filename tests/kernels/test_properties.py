"""Seeded property tests. KOGC_TEST_SCALE multiplies the number of examples."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

import kogc
from kogc.codegen.kernel import emit_kernel
from kogc.codegen.printer import lines_of
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import prompt_program
from kogc.compiler.prompts import with_prompts
from kogc.ir.axes import Axis
from kogc.ir.code import call
from kogc.ir.index import flatten, split, variable
from kogc.verify.schedule import verify
from tests.support.accuracy import TOLERANCES, assert_close, assert_close_after_chunks
from tests.support.engines import changed_target, chunked, schedule_of
from tests.support.random_specs import examples, specs


def seeds(count):
    """CI takes the first."""
    return pytest.mark.parametrize("number", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, count))])


@seeds(6)
def test_kernels_agree_with_the_reference(number):
    @seed(number)
    @examples(4)
    @given(specs(), st.sampled_from([2, 1, 3, 4, 5, 7, 13]), st.sampled_from([4096, 32]), st.sampled_from([16384, 8]))
    def check(text, blocks, panel, poll_words):
        with tempfile.TemporaryDirectory() as folder:
            (spec := Path(folder, "spec.yaml")).write_text(text)
            target = changed_target(Path(folder), "cpu", panel_columns=panel, poll_words=poll_words)
            with kogc.load(spec, "random", "reference", context=128) as reference:
                tokens = np.random.default_rng(0).integers(reference.vocab, size=75)
                expected = reference.logits(tokens)
            with kogc.load(spec, "random", target, context=128, blocks=blocks, prompts="fast") as engine, chunked(0):
                found = engine.logits(tokens)
                assert_close(found, expected, TOLERANCES["cpu"])
                assert np.array_equal(engine.logits(tokens, len(tokens) - 2), found[-2:])
                assert next(engine.generate(tokens)) == found[-1].argmax()
                if engine._backend.chunks:
                    assert_close_after_chunks(engine, tokens, expected, TOLERANCES["cpu"])

    check()


@seeds(4)
def test_ranks_agree_with_the_reference(number):
    @seed(number)
    @examples(4)
    @given(specs(), st.sampled_from([2, 3, 4, 6, 8, 5, 16]), st.sampled_from([2, 1, 3]))
    def check(text, tp, blocks):
        with tempfile.TemporaryDirectory() as folder:
            (spec := Path(folder, "spec.yaml")).write_text(text)
            with kogc.load(spec, "random", "reference", context=128) as reference:
                tokens = np.random.default_rng(0).integers(reference.vocab, size=35)
                expected = reference.logits(tokens)
            with kogc.load(spec, "random", "cpu", tp, context=128, blocks=blocks, prompts="fast") as engine, chunked(0):
                found = engine.logits(tokens)
                assert_close(found, expected, TOLERANCES["cpu"])
                assert np.array_equal(engine.logits(tokens, len(tokens) - 2), found[-2:])
                assert next(engine.generate(tokens)) == found[-1].argmax()
                if engine._backend.chunks:
                    assert_close_after_chunks(engine, tokens, expected, TOLERANCES["cpu"])

    check()


@seed(0)
@examples(100)
@given(specs(), st.sampled_from(["cpu", "h100", "mi300x"]), st.integers(1, 132), st.sampled_from([1, 2, 1, 3, 8]))
def test_every_schedule_passes_the_verifier(text, target, blocks, tp):
    with tempfile.TemporaryDirectory() as folder:
        (spec := Path(folder, "spec.yaml")).write_text(text)
        schedule = schedule_of(spec, target, blocks, context=128, tp=tp)
        model = with_prompts(resolve(spec, weights=False), "fast")
    verify(schedule)
    assert f"constexpr int BLOCKS = {blocks};" in emit_kernel(schedule, prompt_program(model, schedule))


@seed(0)
@examples(500)
@given(*[st.lists(st.sampled_from([1, 2, 3, 4, 6, 8]), min_size=1, max_size=3)] * 2, st.integers(0, 40))
def test_symbolic_indices_equal_plain_arithmetic(new_sizes, old_sizes, offset):
    new, old = (
        tuple(Axis(f"{name}{i}", size) for i, size in enumerate(sizes))
        for name, sizes in [("n", new_sizes), ("o", old_sizes)]
    )
    count = math.prod(new_sizes)
    old = (Axis("top", -(-(count + offset) // math.prod(old_sizes))), *old)
    at = split(flatten(new[::-1], split(variable("i", count), new), offset), old)
    texts = ["".join(lines_of([call("int", at[axis])])).removesuffix(";") for axis in old if at]
    for i in range(count if at else 0):
        flat = np.ravel_multi_index(np.unravel_index(i, new_sizes)[::-1], new_sizes[::-1]) + offset
        found = [eval(text.replace("/", "//"), {"i": i}) for text in texts]
        assert found == list(np.unravel_index(flat, [axis.size for axis in old]))
