"""Times prompts and decoding through the public interface."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kogc.abi.manifest import Manifest
from kogc.api.engine import Engine
from kogc.base.errors import KogcError
from kogc.tools.check import sample_tokens


class Rates(NamedTuple):
    tokens_per_s: float  # of all the requests together
    tokens_per_step: float  # of each


def decode_rates(engine: Engine, prompt_tokens: int, tokens: int) -> Rates:
    """Of as many greedy requests as share a step. The time starts once each has a token, so no prompt is counted."""
    if prompt_tokens + tokens + 1 > engine.context:
        raise KogcError(
            f"{prompt_tokens:,} prompt tokens and {tokens + 1:,} new ones do not fit the context of {engine.context:,}"
        )
    prompts = (sample_tokens(prompt_tokens, engine.vocab, seed) for seed in range(engine.parallel))
    streams = [engine.submit(prompt, tokens + 1, ignore_eos=True) for prompt in prompts]
    with ThreadPoolExecutor(len(streams)) as pool:
        try:
            arrivals = list(pool.map(lambda stream: [time.perf_counter() for _ in stream], streams))
        finally:
            engine.stop()
    start, end = max(each[0] for each in arrivals), max(each[-1] for each in arrivals)
    timed = sum(arrival > start for each in arrivals for arrival in each)
    return Rates(timed / (end - start), len(streams) * (tokens + 1) / sum(stream.steps for stream in streams))


def decode_speed(engine: Engine, prompt_tokens: int, tokens: int) -> float:
    return decode_rates(engine, prompt_tokens, tokens).tokens_per_s


def first_token_seconds(engine: Engine, prompt: Sequence[int]) -> float:
    start = time.perf_counter()
    with contextlib.closing(engine.generate(prompt, 1)) as stream:
        next(stream)
        return time.perf_counter() - start


def prompt_speed(engine: Engine, prompt_tokens: int, seed: int) -> float:
    """Tokens a second, up to the first new one. Each seed's prompt is another, so that next to none is reused."""
    seconds = first_token_seconds(engine, sample_tokens(prompt_tokens, engine.vocab, seed))
    return (prompt_tokens - engine.reused_tokens) / seconds


def cache_bytes_per_token(manifest: Manifest, prompt_tokens: int, tokens: int) -> int:
    """The bytes of caches and states that a step reads, averaged over the timed steps."""
    lengths = range(prompt_tokens + 1, prompt_tokens + tokens + 1)
    reads = (min(length // every, rows) * size for rows, size, every in manifest.cache_bytes for length in lengths)
    return sum(reads) // tokens
