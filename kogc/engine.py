"""The public `Engine`: a loaded model that gives logits and generates tokens."""

from __future__ import annotations

import logging
import operator
import threading
from collections.abc import Generator, Iterable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kogc.errors import KogcError, count_of
from kogc.runtime.backend import Backend, Generation, Request
from kogc.sampling import Sampling

log = logging.getLogger("kogc")


class Engine:
    """Made by `kogc.load`. It runs one request at a time: a new one stops a generation that is still running."""

    def __init__(self, backend: Backend, target: str, vocab: int, context: int, eos_tokens: Iterable[int]) -> None:
        self.target, self.vocab, self.context = target, vocab, context
        self.eos_tokens = frozenset(eos_tokens)
        self.reused_tokens = 0  # of the latest generation's prompt, those that an earlier one had computed
        self._backend: Backend | None = backend
        self._active: tuple[Generation, threading.Event] | None = None  # the event marks it as cut short
        self._lock = threading.RLock()

    def logits(self, ids: Iterable[int], first: int = 0) -> NDArray[np.float32]:
        """Scores [len(ids), vocab] from a fresh sequence. Row t follows ids[0..t].

        Rows before `first` are left out, and their tokens are read as a prompt is.
        """
        prompt = self._prompt(ids)
        first = count_of("first", first, 0, len(prompt) - 1)
        with self._lock:
            return self._idle_backend().logits(prompt, first)

    def generate(
        self,
        ids: Iterable[int],
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        ignore_eos: bool = False,
    ) -> Generator[int, None, None]:
        """Yield the tokens that follow `ids`, an EOS token included. Dropping the iterator stops the kernel."""
        prompt, wanted = self._prompt(ids), count_of("max_tokens", max_tokens, 0, 2**63 - 1)
        eos = () if ignore_eos else sorted(token for token in self.eos_tokens if 0 <= token < self.vocab)
        sampling = Sampling.checked(temperature, top_k, top_p, seed)
        return self._stream(Request(prompt, min(wanted, self.context - len(prompt)), sampling, eos), wanted)

    def stop(self) -> None:
        """End the running generation early, from any thread, even within its prompt. Its iterator simply ends."""
        with self._lock:
            if self._active:
                self._active[0].stop()

    def close(self) -> None:
        """Stop the kernel and free its memory. Closing twice is harmless."""
        with self._lock:
            if self._backend is not None:
                backend, self._backend = self._idle_backend(), None
                backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, request: Request, wanted: int) -> Generator[int, None, None]:
        last = None
        if request.new_tokens:
            with self._lock:
                generation, cut_short = self._active = self._idle_backend().start(request), threading.Event()
                self.reused_tokens = generation.reused
            try:
                while (token := generation.next_token()) is not None:
                    yield (last := token)
            finally:
                generation.stop()
                with self._lock:  # also waits for a thread that is stopping this generation to mark it
                    if self._active and self._active[0] is generation:
                        self._active = None
            if cut_short.is_set():
                raise KogcError("this generation was stopped, because its engine was closed or given another request")
        if request.new_tokens < wanted and last not in request.eos:
            log.warning(f"the context of {self.context:,} tokens is full, so the generation ends here")

    def _idle_backend(self) -> Backend:
        if self._backend is None:
            raise KogcError("this engine is closed")
        if self._active and self._active[0].stop():
            self._active[1].set()
        self._active = None
        return self._backend

    def _prompt(self, ids: Iterable[int]) -> list[int]:
        if self._backend is None:
            raise KogcError("this engine is closed")
        try:
            if isinstance(ids, str | bytes):
                raise TypeError
            prompt = [operator.index(token) for token in ids]
        except TypeError:
            raise KogcError("the prompt must be a flat sequence of token ids (whole numbers)") from None
        check_prompt(prompt, self.context, self.vocab)
        return prompt


def check_prompt(prompt: list[int], context: int, vocab: int | None = None) -> None:
    if not prompt:
        raise KogcError("the prompt is empty; give at least one token")
    if len(prompt) > context:
        raise KogcError(
            f"the prompt has {len(prompt):,} tokens, longer than the context of {context:,}; "
            "shorten it, or raise --context"
        )
    for position, token in enumerate(prompt):
        if vocab is not None and not 0 <= token < vocab:
            raise KogcError(
                f"token id {token} (at position {position}) is out of range: the vocabulary has {vocab:,} ids"
            )
