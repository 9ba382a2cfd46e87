"""Requests that share a step. Each gets the tokens that it gets alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kogc
from kogc.runtime.launch import Run
from tests.runtime.test_drafts import COUNTER
from tests.support.accuracy import golden
from tests.support.drafters import write_drafter
from tests.support.drafting import drafting
from tests.support.engines import emulated
from tests.support.inputs import write
from tests.support.paths import CASES

ENDLESS = 4_000_000
full = pytest.mark.full


@pytest.fixture
def launches(monkeypatch):
    """How many sequences each had."""
    counts, launch = [], Run.launch
    monkeypatch.setattr(
        Run, "launch", lambda run, *rest, **more: (counts.append(len(run._texts)), launch(run, *rest, **more))
    )
    return counts


def together(engine, requests):
    """All are in the line before the first begins."""
    gate = threading.Event()
    engine._worker.submit(engine._worker.job(lambda job: gate.wait()))
    streams = [engine.submit(prompt, count, **settings) for prompt, count, settings in requests]
    gate.set()
    return [list(stream) for stream in streams]


def requests_for(tokens, lengths, counts):
    settings = [{"temperature": 0.9, "top_k": 12, "top_p": 0.8, "seed": 5}, {}, {"temperature": 1.2, "seed": 1}]
    return [
        (tokens[i : i + length], count, settings[i % 3] | {"ignore_eos": i % 2 == 0})
        for i, (length, count) in enumerate(zip(lengths, counts, strict=True))
    ]


@pytest.mark.parametrize(
    ("target", "case", "tp"),
    [
        ("cpu", "gpt_oss", 2),
        ("cpu", "qwen3_next", 1),
        pytest.param("cpu", "deepseek_v4", 1, marks=full),
        pytest.param("h200", "gpt_oss", 1, marks=emulated),
        pytest.param("mi300x", "gpt_oss", 2, marks=emulated),
        pytest.param("h200", "laneformer", 2, marks=[emulated, full]),
        pytest.param("mi300x", "qwen3_next", 1, marks=[emulated, full]),
    ],
)
def test_requests_join_and_leave(target, case, tp, launches):
    tokens, on_cpu = golden(CASES / case)[0], target == "cpu"
    sizes = ((1, 70, 9, 30, 2, 55), (40, 9, 25, 3, 30, 12)) if on_cpu else ((1, 14, 5, 3), (9, 3, 6, 4))
    requests = requests_for(tokens, *sizes)
    with kogc.load(CASES / case, target=target, tp=tp, blocks=2, emulate=not on_cpu, parallel=3) as engine:
        engine.eos_tokens = {7, 30}
        with drafting(2):
            found = together(engine, requests)
        assert max(launches) == 3
        with drafting(0):
            assert found == [list(engine.generate(prompt, count, **settings)) for prompt, count, settings in requests]


@pytest.mark.parametrize("name", ["deepseek_v3", "dflash", "sibling"])
def test_with_a_learned_drafter(name, tmp_path):
    model, draft = (CASES / "qwen3_next",) * 2 if name == "sibling" else write_drafter(name, tmp_path)
    requests = requests_for(golden(CASES / "gpt_oss")[0], (1, 60, 9, 30, 2), (40, 9, 25, 3, 30))
    with kogc.load(model, blocks=2, draft=draft, draft_tokens=3, parallel=4) as engine:
        with drafting(3):
            found = together(engine, requests)
        if name == "sibling":  # which is always right, if its own state is
            assert engine.steps < 0.4 * len(found[-1])
        with drafting(0):
            assert found == [list(engine.generate(prompt, count, **settings)) for prompt, count, settings in requests]


@pytest.mark.parametrize("parallel", [1, 8])
def test_threads_extend_and_fork_one_another_s_texts(parallel):
    texts, settings = [[1, 2]], {"temperature": 1.0, "ignore_eos": True}

    def ask(seed):
        rng = np.random.default_rng(seed)
        earlier = texts[-rng.integers(1, min(len(texts), 9) + 1)]
        prompt = earlier[: rng.choice([200, 200, 20]) * (len(earlier) < 150)] + rng.integers(40, size=9).tolist()
        stream = engine.submit(prompt, 12, seed=seed, **settings)
        made = [next(stream) for _ in range(rng.choice([2, 12]))]
        stream.close()
        texts.append(prompt + made)
        return prompt, made, stream.reused_tokens

    with (
        kogc.load(CASES / "qwen3_next", blocks=2, parallel=parallel) as engine,
        ThreadPoolExecutor(parallel + 2) as pool,
    ):
        answers = list(pool.map(ask, range(80)))
    assert sum(reused for *_, reused in answers) > 200
    with kogc.load(CASES / "qwen3_next", blocks=2, draft="off") as plain:
        for seed, (prompt, made, _) in enumerate(answers):
            assert made == list(plain.generate(prompt, len(made), seed=seed, **settings))


def test_only_generate_stops_a_request_and_only_one_of_its_own():
    with kogc.load(CASES / "llama", blocks=2, context=ENDLESS, parallel=3) as engine:
        shared, own = engine.submit([3], ENDLESS, ignore_eos=True), engine.generate([4], ENDLESS, ignore_eos=True)
        next(shared), next(own)
        assert len(list(engine.submit([5], 4, ignore_eos=True))) == 4
        assert len([next(own) for _ in range(50)]) == 50
        assert len(list(engine.generate([5], 4, ignore_eos=True))) == 4
        with pytest.raises(kogc.KogcError, match="was stopped"):
            list(own)
        dropped = engine.submit([6], ENDLESS, ignore_eos=True)
        next(dropped)
        del dropped
        waiting = [engine.submit([7], ENDLESS, ignore_eos=True) for _ in range(3)]
        waiting[2].stop()
        assert list(waiting[2]) == []
        assert not shared._job.done
        engine.stop()
        assert all(len(list(each)) < ENDLESS - 1 for each in (shared, *waiting))
        assert not engine._backend.device._run


@pytest.mark.parametrize("learned", [False, True])
def test_one_request_s_overflow_ends_no_other(tmp_path, learned):
    spec = write(tmp_path / "counter.yaml", COUNTER)
    with kogc.load(spec, "random", blocks=2, context=200, parallel=3, draft=spec if learned else "lookup") as engine:
        gate = threading.Event()
        engine._worker.submit(engine._worker.job(lambda job: gate.wait()))
        streams = [engine.submit(prompt, 100) for prompt in ([0], [1, 2, 9], [2])]
        gate.set()
        with pytest.raises(kogc.KogcError, match="a key or a value is NaN"):
            list(streams[1])
        assert [list(streams[i]) for i in (0, 2)] == [[(first + i) % 4 for i in range(1, 101)] for first in (0, 2)]
        list(engine.generate([0, 1, 2, 3, 0], 1))
        assert engine.reused_tokens == (0 if learned else 4)  # its drafter's caches were left behind
