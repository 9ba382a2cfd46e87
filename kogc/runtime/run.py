"""Runs a request on a loaded kernel. Between the launch and the last token, Python only reads the results."""

from __future__ import annotations

from collections.abc import Sequence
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
from kogc.runtime.worker import Job


class KernelBackend(LoadedKernel):
    def logits(self, ids: Sequence[int], first: int, job: Job[Any]) -> NDArray[np.float32]:
        with self.device.turns.take(job.check):
            return Run(self, Request(ids, 0, Sampling(), ()), job).logits(first)

    def generate(self, request: Request, job: Job[Any]) -> None:
        with self.device.turns.take(job.check):
            Run(self, request, job).generate()


class Run:
    """A request's launches. Wherever the state is wanted in mid-prompt, a launch comes first that only feeds it."""

    def __init__(self, backend: LoadedKernel, request: Request, job: Job[Any]) -> None:
        self._backend, self._buffers, self._request, self._job = backend, backend.buffers, request, job
        self._prompt = np.array(request.prompt, np.int32)
        self._tokens, self._count = self._buffers.tokens[: request.new_tokens], 0
        self._tokens[:] = NO_TOKEN
        self._wide = range(0)  # the positions of the last launch's wide steps
        ids = np.concatenate([np.array(request.eos, np.int32), self._prompt]).view(np.uint8)
        for memory, address in zip(backend.device.ranks, self._buffers.ids, strict=True):
            memory.write(address, 0, ids)

    def logits(self, first: int) -> NDArray[np.float32]:
        manifest, length, held = self._backend.manifest, len(self._prompt), self._backend.sequences.fresh()
        found, rows = np.empty((length - first, manifest.vocab), np.float32), logit_rows(manifest)
        if first:
            self._launch(held, 0, first, first)
        for begin in range(first, length, rows):
            self._job.check()
            self._launch(held, begin, begin, end := min(begin + rows, length), scored=True)
            parts = np.empty((manifest.tp, end - begin, manifest.rank_vocab), np.float32)
            for memory, address, part in zip(self._backend.device.ranks, self._buffers.logits, parts, strict=True):
                memory.read(address, part)
            found[begin - first : end - first] = np.hstack(list(parts))[:, : manifest.vocab]
        self._job.check()  # a launch that was stopped has left rows unwritten
        return found

    def generate(self) -> None:
        sequences, job, length = self._backend.sequences, self._job, len(self._prompt)
        held, pauses = sequences.resume(self._prompt, self._request.new_tokens, self._request.scope)
        begin = job.reused = len(held.tokens)
        for pause in pauses:
            if pause > begin:
                self._launch(held, begin, pause, pause)
                if job.stopping:
                    break
            sequences.take_snapshot(held, self._prompt[: (begin := pause)])
        else:
            self._launch(held, begin, length - 1, length - 1 + self._request.new_tokens)

        made = self._tokens[: self._count].astype(np.int32)
        is_whole = len(made) == self._request.new_tokens or (len(made) > 0 and made[-1] in self._request.eos)
        if len(made):  # a step that is told to stop has taken its tokens, and gives none
            sequences.keep(held, np.concatenate([self._prompt, made[:-1] if is_whole else made]), exact=True)
        elif wide := self._wide:
            read = wide.start + int(self._buffers.stops[0][1]) * self._backend.manifest.step_tokens
            sequences.keep(held, self._prompt[: min(read, wide.stop)], exact=read < wide.stop)
        if not is_whole:
            job.check()

    def _launch(self, held: Held, begin: int, fed: int, end: int, scored: bool = False) -> None:
        """Run the positions from `begin` up to `end`, unless the job stops. Those before `fed` only feed the state."""
        backend, buffers, request = self._backend, self._buffers, self._request
        sampling, width = request.sampling, backend.manifest.step_tokens
        wide = fed - begin if min(fed - begin, width) > 1 else 0
        first, wide_steps = begin + wide, -(-wide // width)
        self._wide, backend.narrow_steps = range(begin, first), end - first
        common = {
            "seed": sampling.seed,
            "wide_tokens": wide,
            "first_pos": first,
            "prompt_length": len(self._prompt) - first,
            "steps": end - first,
            "eos_count": len(request.eos),
            "top_k": sampling.top_k if sampling.top_k < backend.manifest.vocab else 0,
            "first_tag": backend.take_tags(wide_steps + end - first) + wide_steps,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "peers": tuple(addresses["peer_buffer"] for addresses in backend.addresses),
        }
        launches = []
        for rank, addresses in enumerate(backend.addresses):
            buffers.stops[rank][:], buffers.faults[rank][:] = 0, 0
            own = {
                "state": held.state[rank],
                "eos": buffers.ids[rank],
                "prompt": buffers.ids[rank] + 4 * (len(request.eos) + first),
                "logits": buffers.logits[rank] if scored else 0,
                "tokens": buffers.tokens_address if request.new_tokens and rank == 0 else 0,
                "stop": buffers.stop_addresses[rank],
                "faults": buffers.fault_addresses[rank],
            }
            launches.append(Launch(**addresses, **own, **common, rank=rank))
        self._follow(launches)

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

    def _deliver(self) -> None:
        while self._count < len(self._tokens) and (token := int(self._tokens[self._count])) != NO_TOKEN:
            self._job.put(token)
            self._count += 1
