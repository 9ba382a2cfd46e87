"""An engine through its process's life: Ctrl-C, signal handlers, other threads, finalisers, fork and exit."""

import gc
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kogc
from kogc.runtime import kernel
from tests.support.accuracy import golden
from tests.support.engines import emulated
from tests.support.mishaps import in_a_fork, interruptions
from tests.support.paths import CASES

MODEL = CASES / "llama"
TOKENS, LOGITS = golden(MODEL)
LONG = 100_000  # a context that no test waits for
TARGETS = {
    "reference": {"target": "reference"},
    "cpu": {"target": "cpu", "blocks": 2},
    "h200": {"target": "h200", "blocks": 2, "emulate": True},
}
targets = pytest.mark.parametrize("target", ["reference", "cpu", pytest.param("h200", marks=emulated)])
REQUESTS = {
    "generate": lambda engine: list(engine.generate(TOKENS[:1], 1)),
    "logits": lambda engine: engine.logits(TOKENS[:1]).argmax(1).tolist(),
}
ANSWER = [LOGITS[0].argmax()]


def load(target, **options):
    return kogc.load(MODEL, **TARGETS[target], **options)


def until(condition):
    for _ in range(100_000):
        if condition():
            return
        time.sleep(0.001)
    pytest.fail("it never happened")


def busy(engine):
    return any(job.started for job in engine._worker._jobs[:])


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize("request_name", REQUESTS)
def test_ctrl_c_at_any_line_leaves_the_engine_right_for_every_thread(target, request_name):
    with load(target) as engine, ThreadPoolExecutor(1) as pool:
        for _ in interruptions(lambda: REQUESTS[request_name](engine)):
            assert pool.submit(REQUESTS["generate"], engine).result() == ANSWER


def test_ctrl_c_at_any_line_spoils_no_snapshot():
    tokens, logits = golden(CASES / "gpt_oss")
    lengths = iter(np.random.default_rng(0).integers(2, len(tokens), 10_000))
    with kogc.load(CASES / "gpt_oss", blocks=2) as engine:
        for _ in interruptions(lambda: next(engine.generate(tokens[: next(lengths)], 100, ignore_eos=True))):
            length = next(lengths)
            assert list(engine.generate(tokens[:length], 1)) == [logits[length - 1].argmax()]


def test_ctrl_c_at_any_line_of_closing_leaves_it_to_the_next_close():
    engines = [load("cpu")]
    for _ in interruptions(lambda: engines[-1].close()):
        engines[-1].close()
        assert not engines[-1]._backend.device.ranks[0].arrays
        engines.append(load("cpu"))


@pytest.mark.parametrize("request_name", REQUESTS)
def test_a_handler_may_close_the_engine_at_any_line(request_name):
    """A trace function cuts in as a signal's handler does."""
    engines = [load("cpu")]
    request, close = (lambda: REQUESTS[request_name](engines[-1])), (lambda: engines[-1].close())
    for answer in interruptions(request, close, kogc.KogcError):
        assert answer in (ANSWER, None)
        assert not engines.pop()._backend.device.ranks[0].arrays
        engines.append(load("cpu"))


def test_a_handler_may_stop_or_use_the_engine_at_any_line():
    with load("cpu") as engine:
        for answer in interruptions(lambda: REQUESTS["generate"](engine), engine.stop, ()):
            assert answer in (ANSWER, [])
        inner = []
        for answer in interruptions(
            lambda: REQUESTS["logits"](engine), lambda: inner.append(engine.logits(TOKENS[:3])), ()
        ):
            assert answer == ANSWER
            assert inner.pop().argmax(1).tolist() == LOGITS[:3].argmax(1).tolist()


@targets
@pytest.mark.parametrize("request_name", REQUESTS)
def test_another_thread_may_close_the_engine_within_a_prompt(target, request_name):
    with load(target, context=LONG) as engine, ThreadPoolExecutor(1) as pool:
        prompt = [1] * (LONG - 1)
        answer = pool.submit(engine.logits if request_name == "logits" else lambda p: list(engine.generate(p)), prompt)
        until(lambda: busy(engine))
        engine.close()
        with pytest.raises(kogc.KogcError, match="was stopped, because its engine was closed"):
            answer.result()


@targets
def test_a_forked_child_may_use_an_idle_engine(target):
    def child():
        assert REQUESTS["generate"](engine) == REQUESTS["logits"](engine) == ANSWER
        engine.close()

    with load(target) as engine:
        assert REQUESTS["generate"](engine) == ANSWER
        in_a_fork(child)
        assert REQUESTS["logits"](engine) == ANSWER


@targets
def test_a_fork_in_mid_generation_is_an_error_in_the_child_alone(target):
    def child():
        with pytest.raises(kogc.KogcError, match="belongs to the process that this one was forked from"):
            list(stream)
        if target != "reference":
            with pytest.raises(kogc.KogcError, match="forked while the kernel was running"):
                engine.logits([1])
        engine.close()

    with load(target, context=LONG) as engine:
        stream = engine.generate(TOKENS[:1], LONG - 1, ignore_eos=True)
        assert [next(stream)] == ANSWER
        in_a_fork(child)
        assert 0 <= next(stream) < engine.vocab


@pytest.mark.parametrize("target", ["cpu", pytest.param("h200", marks=emulated)])
def test_two_engines_with_ranks_may_run_from_two_threads(target):
    with load(target, tp=2) as first, load(target, tp=2) as second, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(REQUESTS["logits"], [first, second] * 2)) == [ANSWER] * 4
        pairs = zip(*(engine.generate(TOKENS[:1], 3, ignore_eos=True) for engine in (first, second)), strict=True)
        assert [one == other for one, other in pairs] == [True] * 3


@targets
def test_a_dropped_engine_ends_its_thread_even_from_a_cycle(target):
    before = set(threading.enumerate())
    engine = load(target, context=LONG)
    (thread,) = (each for each in set(threading.enumerate()) - before if each.name == "kogc-worker")
    engine.stream = engine.generate([1], LONG - 1, ignore_eos=True)
    next(engine.stream)
    backend = weakref.ref(engine._backend)
    engine.stop()
    del engine
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
    gc.collect()
    assert backend() is None


def test_a_failed_load_frees_what_it_had_taken(monkeypatch):
    def fail(manifest, checkpoint, streams, *_):
        memories.append(streams[0][0])
        raise kogc.KogcError("unreadable")

    memories = []
    monkeypatch.setattr(kernel, "pack", fail)
    with pytest.raises(kogc.KogcError, match="unreadable"):
        load("cpu")
    assert not memories[0].arrays


@pytest.mark.parametrize(
    "ending",
    [
        "atexit.register(engine.close)",
        "holder = type('Holder', (), {'__del__': lambda self, engine=engine: engine.close()})()",
        "threading.Thread(target=engine.logits, args=[[1] * 99_999], daemon=True).start()",
        "os.wait() if os.fork() else None",
    ],
    ids=["atexit", "finaliser", "daemon", "fork"],
)
def test_a_process_may_end_at_any_time(ending):
    script = (
        "import atexit, logging, os, threading, kogc\nlogging.disable()\nthreading.excepthook = lambda _: None\n"
        f"engine = kogc.load({str(MODEL)!r}, blocks=2, context={LONG})\n"
        f"next(stream := engine.generate([3], {LONG - 1}, ignore_eos=True))\n{ending}"
    )
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
