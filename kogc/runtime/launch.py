"""One launch of a kernel. Between its start and its last token, Python only reads the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.abi.manifest import Manifest
from kogc.abi.sampling import Sampling
from kogc.abi.structs import (
    FULL_TRUST,
    HOST_ABORT,
    HOST_STOP,
    LEARNED,
    NO_TOKEN,
    SEQUENCE,
    SEQUENCE_SHIFT,
    STARTS_STEP,
    Launch,
)
from kogc.runtime.buffers import text_start
from kogc.runtime.chunks import after_grace
from kogc.runtime.drafts import Drafts
from kogc.runtime.faults import first_fault
from kogc.runtime.kernel import LoadedKernel
from kogc.runtime.sequences import Addresses, Tokens


@dataclass(eq=False)
class Text:
    """A sequence, as templates/abi.h describes it. Launches keep this up to date."""

    state: Addresses
    tokens: Tokens  # with room for those to come
    known: int
    read: int
    first_sampled: int
    end: int
    place: int = 0  # among the kernel's texts
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)
    eos: Sequence[int] = ()
    trust: int = FULL_TRUST
    steps: int = 0  # that have given it tokens

    def upload(self, kernel: LoadedKernel) -> None:
        """Once, before its first launch."""
        for memory, address in zip(kernel.device.ranks, kernel.buffers.texts, strict=True):
            memory.write(address, 4 * text_start(kernel.manifest, self.place), self.tokens[: self.known].view(np.uint8))


def inputs_of(manifest: Manifest, texts: Sequence[Text], rank: int) -> dict[str, NDArray[Any]]:
    """By the names of `Launch`'s pointers to them. One after another, they keep each other aligned."""
    sequences, first_eos = np.zeros(len(texts), SEQUENCE), 0
    for record, text in zip(sequences, texts, strict=True):
        own = text.sampling
        values = {name: getattr(text, name) for name in ("known", "read", "first_sampled", "end", "trust")}
        values |= {"seed": own.seed, "temperature": own.temperature, "top_p": own.top_p}
        values |= {"top_k": own.top_k if own.top_k < manifest.vocab else 0, "last": text.tokens[text.known - 1]}
        values |= {"state": text.state[rank] - texts[0].state[rank], "text": text_start(manifest, text.place)}
        for name, value in (values | {"first_eos": first_eos, "eos_count": len(text.eos)}).items():
            record[name] = value
        first_eos += len(text.eos)
    return {"sequences": sequences, "eos": np.array([token for text in texts for token in text.eos], np.int32)}


class Run:
    def __init__(self, kernel: LoadedKernel, texts: Sequence[Text], drafts: Drafts, width: int | None = None) -> None:
        self._kernel, self._buffers, self._texts, self._drafts = kernel, kernel.buffers, texts, drafts
        self._width, self._count = width or kernel.manifest.step_tokens, 0

    def launch(
        self,
        is_to_stop: Callable[[], bool],
        on_token: Callable[[Text, int], None] = lambda text, token: None,
        **outputs: Sequence[int],
    ) -> None:
        """Until a text ends, or it is stopped. `outputs` are each rank's `logits` or `draft_logits`."""
        kernel, texts = self._kernel, self._texts
        assert all(text.read < text.end for text in texts), "a kernel's first step is never empty"
        # A drafter may take a step to catch up with each of the model's, one for each draft, and one at the end.
        each = 2 * len(texts) + self._drafts.most + 1 if self._drafts.drafter == LEARNED else 1
        first_tag = kernel.take_tags(each * sum(text.end - text.read for text in texts) + each - 1)
        launches = [
            self._argument(
                rank, kernel.addresses, first_tag=first_tag, **{name: each[rank] for name, each in outputs.items()}
            )
            for rank in range(kernel.manifest.tp)
        ]
        sampled = texts[0].end - max(texts[0].read, texts[0].first_sampled)
        try:
            self._follow(launches, is_to_stop, on_token)
        finally:
            self._buffers.tokens[: self._count + self._width] = NO_TOKEN
        outcome = self._buffers.outcomes[0][0]
        steps = int(outcome["steps"])
        for text, read, trust in zip(texts, outcome["read"].tolist(), outcome["trust"].tolist(), strict=False):
            text.read, text.trust = read, trust
        kernel.end_launch(first_tag + steps, range(steps - max(sampled - texts[0].end + texts[0].read, 0), steps))

    def read_chunk(self, tokens: int, is_to_stop: Callable[[], bool]) -> bool:
        """Of its one text, with the prompt program. False if it was stopped, which spoils the state as a fault does."""
        kernel, (text,) = self._kernel, self._texts
        assert kernel.chunks
        kernel.chunks.clear_barriers()
        addresses = [usual | own for usual, own in zip(kernel.addresses, kernel.chunks.addresses, strict=True)]
        chunk = {"chunk_first": text.read, "chunk_tokens": tokens}
        launches = [self._argument(rank, addresses, **chunk) for rank in range(kernel.manifest.tp)]
        self._follow(launches, after_grace(is_to_stop), lambda text, token: None)
        is_whole = all(outcome["steps"][0] for outcome in self._buffers.outcomes)
        text.read += tokens * is_whole
        return is_whole

    def _argument(self, rank: int, addresses: Sequence[dict[str, int]], **fields: int) -> Launch:
        kernel, buffers, drafts = self._kernel, self._buffers, self._drafts
        buffers.outcomes[rank][:], buffers.faults[rank][:] = 0, 0
        tables = inputs_of(kernel.manifest, self._texts, rank)
        data = np.concatenate([each.view(np.uint8) for each in tables.values()])
        kernel.device.ranks[rank].write(buffers.inputs[rank], 0, data)
        starts = accumulate((each.nbytes for each in tables.values()), initial=buffers.inputs[rank])
        return Launch(
            **addresses[rank],
            **dict(zip(tables, starts, strict=False)),
            **fields,
            state=self._texts[0].state[rank],
            texts=buffers.texts[rank],
            tokens=buffers.tokens_address if rank == 0 else 0,
            stop=buffers.outcome_addresses[rank],
            faults=buffers.fault_addresses[rank],
            drafts=drafts.packed,
            sequence_count=len(self._texts),
            width=self._width,
            most_drafts=drafts.most,
            drafter=drafts.drafter,
            versions=kernel.sharing.versions,
            rank=rank,
            peers=tuple(each["peer_buffer"] for each in addresses),
        )

    def _follow(
        self, launches: list[Launch], is_to_stop: Callable[[], bool], on_token: Callable[[Text, int], None]
    ) -> None:
        device, how = self._kernel.device, HOST_ABORT  # if one rank fails, the others are waiting for it
        try:
            device.launch(launches)
            while not is_to_stop() and not device.wait(self._buffers.tokens[self._count : self._count + 1]):
                self._deliver(on_token)
            how = HOST_STOP
        finally:
            for outcome in self._buffers.outcomes:
                outcome["stop"] = how
            try:
                device.join()
            finally:
                self._deliver(on_token)
        if (faults := np.stack(self._buffers.faults))["step"].any():
            raise first_fault(self._kernel.manifest, faults, launches[0].chunk_tokens > 0)

    def _deliver(self, on_token: Callable[[Text, int], None]) -> None:
        words = self._buffers.tokens
        while self._count < len(words) and (word := int(words[self._count])) != NO_TOKEN:
            number, token = divmod(word & ~STARTS_STEP, 1 << SEQUENCE_SHIFT)
            text, self._count = self._texts[number], self._count + 1
            text.tokens[text.known], text.known = token, text.known + 1
            text.steps += bool(word & STARTS_STEP)
            on_token(text, token)
