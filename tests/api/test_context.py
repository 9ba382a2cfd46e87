"""The context that `kogc serve` takes when it is given none."""

import logging

import pytest

from kogc.api.context import fitting_context
from kogc.api.loader import Options, open_engine
from kogc.base import host
from kogc.compiler.model import resolve
from kogc.compiler.pipeline import generate
from kogc.target import load_target
from tests.support.inputs import copy_case, edit_json


@pytest.fixture
def folder(tmp_path):
    edit_json((folder := copy_case("llama", tmp_path)) / "config.json", max_position_embeddings=1_000_000)
    return folder


def opened(folder, context=None):
    engine, manifest = open_engine(resolve(folder, context=context), Options("cpu", blocks=2, fills_memory=True))
    with engine:
        assert len(list(engine.generate([1, 2], 2, ignore_eos=True))) == 2
    return manifest


def test_it_is_the_model_s_own_limit_or_as_much_as_memory_holds(folder, monkeypatch, caplog):
    whole = opened(folder)
    assert whole.context == 1_000_000
    monkeypatch.setattr(host, "memory_bytes", lambda: whole.sizes.state)
    with caplog.at_level(logging.INFO, "kogc"):
        part = opened(folder)
    assert 0.44 < 2 * part.sizes.state / whole.sizes.state <= 0.45  # two sequences, in half of nine tenths
    assert f"the context is {part.context:,} tokens, as much as this machine has room for" in caplog.text
    assert opened(folder, 1_000_000).context == 1_000_000


def test_a_gpu_gives_up_its_spare_sequence_before_the_usual_context(folder):
    def manifest(context):
        return generate(resolve(folder, context=context), load_target("h200", 2), {})[1]

    longest, token = manifest(1_000_000), manifest(32_768).sizes.state // 32_768
    for room, running, expected in [
        (5_000_000, 4, 1_000_000),
        (205_000, 1, 102_400),
        (205_000, 3, 51_200),
        (50_000, 1, 32_768),
        (21_000, 2, 10_240),
    ]:
        assert fitting_context(longest, room * token, running, on_host=False) == expected
