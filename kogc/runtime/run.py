"""Runs a request on a loaded kernel. Between the launch and the last token, Python only reads the results."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.abi.sampling import Sampling
from kogc.abi.structs import HOST_ABORT, HOST_STOP, NO_TOKEN, Launch
from kogc.runtime.backend import Request
from kogc.runtime.buffers import logit_rows
from kogc.runtime.faults import first_fault
from kogc.runtime.kernel import LoadedKernel
from kogc.runtime.sequences import Held
from kogc.runtime.steps import Steps, slots_of
from kogc.runtime.worker import Job


class KernelBackend(LoadedKernel):
    logits_together = True  # or else they come from decoding steps, which give the same bits

    def logits(self, ids: Sequence[int], first: int, job: Job[Any]) -> NDArray[np.float32]:
        with self.device.turns.take(job.check):
            return Run(self, Request(ids, 0, Sampling(), ()), job).logits(first)

    def generate(self, request: Request, job: Job[Any]) -> None:
        with self.device.turns.take(job.check):
            Run(self, request, job).generate()


class Run:
    """A request's launches. Wherever the state is wanted in mid-prompt, a launch comes first that only feeds it."""

    def __init__(self, backend: KernelBackend, request: Request, job: Job[Any]) -> None:
        self._backend, self._buffers, self._request, self._job = backend, backend.buffers, request, job
        self._prompt = np.array(request.prompt, np.int32)
        self._tokens, self._count = self._buffers.tokens[: request.new_tokens], 0
        self._tokens[:] = NO_TOKEN

    def logits(self, first: int) -> NDArray[np.float32]:
        manifest, length, held = self._backend.manifest, len(self._prompt), self._backend.sequences.fresh()
        found, rows = np.empty((length - first, manifest.vocab), np.float32), logit_rows(manifest)
        for begin in range(first, length, rows):
            self._job.check()
            steps, end = self._feeding(held, 0 if begin == first else begin, begin), min(begin + rows, length)
            steps.add(slots_of(0, begin, self._prompt[begin:end]), True, self._backend.logits_together)
            self.launch(steps, logits=True)
            parts = np.empty((manifest.tp, end - begin, manifest.rank_vocab), np.float32)
            for memory, address, part in zip(self._backend.device.ranks, self._buffers.logits, parts, strict=True):
                memory.read(address, part)
            found[begin - first : end - first] = np.hstack(list(parts))[:, : manifest.vocab]
        self._job.check()  # a launch that was stopped has left rows unwritten
        return found

    def generate(self) -> None:
        sequences, job, length = self._backend.sequences, self._job, len(self._prompt)
        held, pauses = sequences.resume(self._prompt, self._request.new_tokens, self._request.scope)
        begin = fed = job.reused = len(held.tokens)
        for pause in pauses:
            if pause > begin:
                fed = begin + self.launch(self._feeding(held, begin, pause))
                if job.stopping:
                    break
            sequences.take_snapshot(held, self._prompt[: (begin := pause)])
        else:
            steps = self._feeding(held, begin, length - 1)
            steps.add(slots_of(0, length - 1, self._prompt[-1:]), True, further=self._request.new_tokens - 1)
            fed = begin + self.launch(steps)

        made = self._tokens[: self._count].astype(np.int32)
        is_whole = len(made) == self._request.new_tokens or (len(made) > 0 and made[-1] in self._request.eos)
        if len(made):  # a step that is told to stop has taken its tokens, and gives none
            sequences.keep(held, np.concatenate([self._prompt, made[:-1] if is_whole else made]), exact=True)
        else:
            sequences.keep(held, self._prompt[:fed], exact=True)
        if not is_whole:
            job.check()

    def _feeding(self, held: Held, begin: int, end: int) -> Steps:
        """Steps that only feed the state with some of the prompt."""
        steps = Steps(self._backend.manifest)
        steps.add(slots_of(steps.sequence(held.state, self._request.sampling), begin, self._prompt[begin:end]), False)
        return steps

    def launch(self, steps: Steps, logits: bool = False) -> int:
        """Run them, unless the job stops. In a generation, it gives the number of their slots that were used."""
        backend, buffers, request = self._backend, self._buffers, self._request
        backend.decoded, launches = steps.decoded, []
        common = {
            "eos_count": len(request.eos),
            "first_tag": backend.take_tags(steps.count),
            "peers": tuple(addresses["peer_buffer"] for addresses in backend.addresses),
        }
        for rank, (memory, addresses) in enumerate(zip(backend.device.ranks, backend.addresses, strict=True)):
            buffers.stops[rank][:], buffers.faults[rank][:] = 0, 0
            tables = steps.tables(rank) | {"eos": np.array(request.eos, np.int32)}
            memory.write(buffers.inputs[rank], 0, np.concatenate([each.view(np.uint8) for each in tables.values()]))
            starts = accumulate((each.nbytes for each in tables.values()), initial=buffers.inputs[rank])
            own = dict(zip(tables, starts, strict=False)) | {
                "range_count": len(tables["ranges"]),
                "state": steps.state(rank),
                "logits": buffers.logits[rank] if logits else 0,
                "tokens": buffers.tokens_address if request.new_tokens and rank == 0 else 0,
                "stop": buffers.stop_addresses[rank],
                "faults": buffers.fault_addresses[rank],
            }
            launches.append(Launch(**addresses, **own, **common, rank=rank))
        self._follow(launches)
        return int(buffers.stops[0][1])

    def _follow(self, launches: list[Launch]) -> None:
        device, how = self._backend.device, HOST_ABORT  # if one rank fails, the others are waiting for it
        try:
            device.launch(launches)
            while not self._job.stopping and not device.wait(self._tokens[self._count : self._count + 1]):
                self._deliver()
            how = HOST_STOP
        finally:
            for stop in self._buffers.stops:
                stop[0] = how
            device.join()
        self._deliver()
        if (faults := np.stack(self._buffers.faults))["step"].any():
            raise first_fault(self._backend.manifest, faults)
        self._backend.in_step = True

    def _deliver(self) -> None:
        while self._count < len(self._tokens) and (token := int(self._tokens[self._count])) != NO_TOKEN:
            self._job.put(token)
            self._count += 1
