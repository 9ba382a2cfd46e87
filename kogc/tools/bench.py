"""Times prompts and decoding through the public interface."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from kogc.abi.manifest import Manifest
from kogc.api.engine import Engine
from kogc.base.errors import KogcError
from kogc.tools.check import sample_tokens


def decode_speed(engine: Engine, prompt_tokens: int, tokens: int) -> float:
    """Greedy tokens a second, from the first token to the last, so that the prompt is not counted."""
    if prompt_tokens + tokens + 1 > engine.context:
        raise KogcError(
            f"{prompt_tokens:,} prompt tokens and {tokens + 1:,} new ones do not fit the context of {engine.context:,}"
        )
    stream = engine.generate(sample_tokens(prompt_tokens, engine.vocab), tokens + 1, ignore_eos=True)
    next(stream)
    start = time.perf_counter()
    arrivals = [time.perf_counter() for _ in stream]  # the stream's end frees memory, which is no part of a token
    return len(arrivals) / (arrivals[-1] - start)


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
