"""The public `Engine`: a loaded model that gives logits and generates tokens."""

from __future__ import annotations

import contextlib
import itertools
import logging
import operator
import weakref
from collections.abc import Callable, Generator, Iterable, Sized
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from kogc.abi.sampling import Sampling
from kogc.base.errors import KogcError, PromptTooLong, count_of
from kogc.runtime.backend import Backend, Request, Scope
from kogc.runtime.worker import Job, Stopped, Worker

log = logging.getLogger("kogc")
T = TypeVar("T")


class Engine:
    """Made by `kogc.load`. It runs one request at a time: a new one stops a generation that is still running.

    Its methods may be called from any thread, or from a signal's handler, and may be interrupted at any point.
    """

    def __init__(
        self, load: Callable[[Job[Any]], Backend], target: str, vocab: int, context: int, eos_tokens: Iterable[int]
    ) -> None:
        self.target, self.vocab, self.context = target, vocab, context
        self.eos_tokens = frozenset(eos_tokens)
        self.reused_tokens = 0  # of the latest generation's prompt, those that an earlier one had computed
        loaded = contextlib.ExitStack()
        self._worker = Worker(loaded.close)
        weakref.finalize(self, self._worker.retire).atexit = False  # the process's end frees as much
        try:
            self._backend: Backend = self._worker.call(lambda job: loaded.enter_context(contextlib.closing(load(job))))
        except BaseException:
            self.close()
            raise

    def logits(self, ids: Iterable[int], first: int = 0) -> NDArray[np.float32]:
        """Scores [len(ids), vocab] from a fresh sequence. Row t follows ids[0..t].

        Rows before `first` are left out, and their tokens are read as a prompt is.
        """
        prompt = self._prompt(ids)
        first = count_of("first", first, 0, len(prompt) - 1)
        return self._worker.call(lambda job: self._backend.logits(prompt, first, job))

    def generate(
        self,
        ids: Iterable[int],
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        ignore_eos: bool = False,
        *,
        scope: str | None = None,
    ) -> Generator[int, None, None]:
        """Yield the tokens that follow `ids`, an EOS token included. Dropping the iterator stops the kernel.

        A server gives `scope`. The request then reuses only that scope's work, and only whole blocks and turns of it.
        """
        prompt, wanted = self._prompt(ids), count_of("max_tokens", max_tokens, 0, 2**63 - 1)
        ends = sorted({token for token in self.eos_tokens if 0 <= token < self.vocab})
        eos, shared = () if ignore_eos else ends, None if scope is None else Scope(scope, ends)
        sampling = Sampling.checked(temperature, top_k, top_p, seed)
        return self._stream(Request(prompt, min(wanted, self.context - len(prompt)), sampling, eos, shared), wanted)

    def stop(self) -> None:
        """End the running generation early, from any thread, even within its prompt. Its iterator simply ends."""
        self._worker.cancel_generations()

    def close(self) -> None:
        """Stop the kernel and free its memory. A request that this cuts short raises. Closing twice is harmless."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, request: Request, wanted: int) -> Generator[int, None, None]:
        last = None
        if request.new_tokens:
            job: Job[None] = self._worker.job(lambda job: self._backend.generate(request, job), is_generation=True)
            try:
                self._worker.submit(job)
                for token in job.tokens():
                    if last is None:
                        self.reused_tokens = job.reused
                    yield (last := token)
                job.result()
            except Stopped:
                if job.cancelled:
                    return
                raise
            finally:
                job.cancel()
                if last is None:
                    self.reused_tokens = job.reused
        if request.new_tokens < wanted and last not in request.eos:
            log.warning(f"the context of {self.context:,} tokens is full, so the generation ends here")

    def _inspect(self, read: Callable[[], T]) -> T:
        """Read something of the backend's, once it is idle."""
        return self._worker.call(lambda job: read())

    def _prompt(self, ids: Iterable[int]) -> list[int]:
        self._worker.check_open()
        try:
            if isinstance(ids, str | bytes):
                raise TypeError
            prompt = [operator.index(token) for token in itertools.islice(ids, self.context + 1)]
        except TypeError:
            raise KogcError("the prompt must be a flat sequence of token ids (whole numbers)") from None
        if len(prompt) > self.context:  # the rest is not read, and may have no end
            is_sized = isinstance(ids, Sized)
            raise PromptTooLong(operator.length_hint(ids) if is_sized else self.context, self.context, is_sized)
        check_prompt(prompt, self.context, self.vocab)
        return prompt


def check_prompt(prompt: list[int], context: int, vocab: int | None = None) -> None:
    if not prompt:
        raise KogcError("the prompt is empty; give at least one token")
    if len(prompt) > context:
        raise PromptTooLong(len(prompt), context)
    for position, token in enumerate(prompt):
        if vocab is not None and not 0 <= token < vocab:
            raise KogcError(
                f"token id {token} (at position {position}) is out of range: the vocabulary has {vocab:,} ids"
            )
