"""Fast prompts in an engine: when chunks are used, and how they go with reuse, other requests and stopping."""

import logging

import numpy as np
import pytest

import kogc
from kogc.abi.structs import HOST_STOP
from kogc.runtime import batch, chunks
from kogc.runtime.launch import Run
from tests.support.accuracy import TOLERANCES, assert_close, golden
from tests.support.drafting import drafting, generated
from tests.support.engines import changed_target, chunked, emulated
from tests.support.inputs import copy_case, edit_tensors, read_tensors, write
from tests.support.paths import CASES


def load(case, **options):
    return kogc.load(CASES / case, blocks=2, prompts="fast", **options)


@pytest.fixture
def launches(monkeypatch):
    """A chunk's length, or 0 for a launch of decoding's steps."""
    seen, follow = [], Run._follow

    def watched(run, given, *rest):
        seen.append(given[0].chunk_tokens)
        follow(run, given, *rest)

    monkeypatch.setattr(Run, "_follow", watched)
    return seen


def assert_right(engine, case, length, reused):
    tokens, expected = golden(CASES / case)
    with drafting(0):
        _, logits, _ = generated(engine, tokens[:length], 1)
    assert engine.reused_tokens == reused
    assert_close(logits[:, : engine.vocab], expected[length - 1 : length], TOLERANCES["cpu"])


def test_only_what_is_long_enough_takes_a_chunk(tmp_path, launches):
    with load("llama", target=changed_target(tmp_path, "cpu", prompt_tokens=64), context=256) as engine:
        least = engine._backend.manifest.chunks.least_tokens
        for first, (length, expected) in enumerate([(least, []), (least + 1, [least]), (128 + least, [64, 64])]):
            launches.clear()
            list(engine.generate([first] * length, 1))
            assert launches == [*expected, 0]
        launches.clear()
        list(engine.generate([2] * (130 + least), 1))
        assert launches == [0]


@pytest.mark.parametrize(
    ("target", "prompts", "is_fast"),
    [
        ("cpu", "auto", False),
        *(pytest.param("h200", *each, marks=emulated) for each in [("auto", True), ("exact", False)]),
    ],
)
def test_auto_is_fast_only_on_a_gpu(target, prompts, is_fast):
    with kogc.load(CASES / "llama", target=target, blocks=2, emulate=target != "cpu", prompts=prompts) as engine:
        assert bool(engine._backend.next_chunk(200)) == is_fast


@pytest.mark.parametrize("prompts", ["quick", None, True])
def test_another_word_is_refused(prompts):
    with pytest.raises(kogc.KogcError, match="prompts must be auto, exact or fast"):
        kogc.load(CASES / "llama", prompts=prompts)


@pytest.mark.parametrize("case", ["llama", "gpt_oss", "qwen3_next", "deepseek_v4"])
def test_chunks_and_steps_go_on_from_each_other_and_from_a_snapshot(case):
    with load(case) as engine:
        for length, reused, each in ((21, 0, 8), (30, 21, 0), (59, 30, 11), (59, 58, 11), (70, 59, 64)):
            with chunked(each):
                assert_right(engine, case, length, reused)
        with chunked(9):
            assert_right(engine, case, 59, 58)


def test_others_take_steps_between_a_long_prompt_s_chunks(launches):
    tokens, expected = golden(CASES / "gpt_oss")
    with load("gpt_oss", parallel=2, context=100_000) as engine, chunked(8):
        running = engine.submit([3], 90_000, ignore_eos=True)
        next(running), launches.clear()
        assert list(engine.submit(tokens[:41], 1)) == [expected[40].argmax()]
        between = launches[launches.index(8) :][:9]
        assert between == [8, 0] * 4 + [8]
        made = [next(running) for _ in range(20)]
        running.close()
        assert made == list(engine.generate([3], 21, ignore_eos=True))[1:]


def test_a_stopped_prompt_keeps_its_whole_chunks_and_shows_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(batch, "_PROGRESS_SECONDS", -1)
    with load("qwen3_next") as engine, chunked(10) as lengths, caplog.at_level(logging.INFO, "kogc"):
        monkeypatch.setattr(batch.log, "filters", [lambda record: len(lengths) != 3 or engine.stop() or True])
        assert list(engine.generate(golden(CASES / "qwen3_next")[0][:60], 5)) == []
        assert lengths == [10] * 3
        assert "read 30 of the prompt's 60 tokens" in caplog.text
        monkeypatch.undo()
        assert_right(engine, "qwen3_next", 60, 30)


@pytest.mark.parametrize(("target", "tp"), [("cpu", 2), pytest.param("mi300x", 2, marks=emulated)])
def test_a_chunk_that_is_cut_short_is_not_reused(monkeypatch, target, tp):
    monkeypatch.setattr(chunks, "_GRACE_SECONDS", -1)
    with load("qwen3_next", target=target, tp=tp, emulate=target != "cpu") as engine, chunked(10) as lengths:
        device, launch = engine._backend.device, engine._backend.device.launch

        def stopping(launches):
            if lengths:
                engine.stop()
                engine._backend.buffers.outcomes[0]["stop"] = HOST_STOP  # as the host would, a moment later
            launch(launches)

        monkeypatch.setattr(device, "launch", stopping)
        assert list(engine.generate(golden(CASES / "qwen3_next")[0][:24], 5)) == []
        assert lengths == [10]
        monkeypatch.undo()
        assert_right(engine, "qwen3_next", 24, 0)


@emulated
@pytest.mark.parametrize(
    ("case", "name", "value", "chunks"),
    [("llama", "down_proj.weight", 5000, []), ("gpt_oss", "experts.down_proj_scales", 136, [8, 3] * 2)],
)
def test_only_a_weight_past_a_chunk_s_range_is_left_to_decoding_s_steps(tmp_path, caplog, case, name, value, chunks):
    """GPT-OSS's own experts have weights in the thousands."""
    weight = read_tensors(folder := copy_case(case, tmp_path))[name := f"model.layers.0.mlp.{name}"]
    weight[..., 3, 0] = value
    edit_tensors(folder, {name: weight})
    tokens = golden(folder)[0][:12]
    with kogc.load(folder, target="reference") as reference:
        expected = reference.logits(tokens, 11)
    with kogc.load(folder, target="h200", blocks=2, emulate=True) as engine, chunked(8) as lengths, drafting(0):
        assert_close(generated(engine, tokens, 1)[1], expected, TOLERANCES["cpu"])
        assert_close(engine.logits(tokens, 11), expected, TOLERANCES["cpu"])
    assert lengths == chunks
    assert ("read again in slower steps" in caplog.text) == (not chunks)


def test_a_model_that_can_have_no_chunks_says_why(tmp_path, caplog):
    spec = """
        params: {vocab: 12, hidden: 32}
        weights:
          embed: embed [vocab, hidden]
          head: head [vocab] <- [hidden]
        decode: |
          logits = head @ embed[token]
    """
    with (
        caplog.at_level(logging.INFO, "kogc"),
        kogc.load(write(tmp_path / "spec.yaml", spec), "random", blocks=2, prompts="fast") as engine,
        chunked(8),
    ):
        assert np.array_equal(engine.logits([1] * 20 + [2], 20), engine.logits([2]))
    assert "not in chunks, since it keeps nothing of a prompt" in caplog.text
