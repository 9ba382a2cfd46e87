"""Runs a request on a loaded kernel. Between the launch and the last token, Python only reads the results."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kogc.errors import KogcError
from kogc.runtime.abi import FAULT, HOST_ABORT, HOST_STOP, NO_TOKEN, Launch
from kogc.runtime.backend import Request
from kogc.runtime.faults import first_fault

if TYPE_CHECKING:
    from kogc.runtime.kernel import KernelBackend

_running: set[Run] = set()  # keeps a launch's memory alive for as long as its kernel is


class Run:
    """A request's launch. Wherever the state is wanted in mid-prompt, a launch comes first that only feeds it."""

    def __init__(self, backend: KernelBackend, request: Request, logits: Sequence[int] = (), first: int = 0) -> None:
        """`logits` has an address in each rank, for the rows from `first` on."""
        self._backend, self._request, self._logits, self._count = backend, request, logits, 0
        self._prompt, sequences, ranks = np.array(request.prompt, np.int32), backend.sequences, backend.device.ranks
        if logits:
            self._held, self._pauses = sequences.fresh(), [first] if first else []
        else:
            self._held, self._pauses = sequences.resume(self._prompt, request.new_tokens)
        self.reused = len(self._held.tokens)
        self._lock, self._stopping = threading.RLock(), False  # a waiting thread may take the lock again at once
        self._addresses: list[dict[str, int]] = [{} for _ in ranks]
        self._host: list[dict[str, NDArray[Any]]] = [
            {"stop": np.zeros(2, np.uint32), "faults": np.zeros(backend.manifest.target.blocks, FAULT)} for _ in ranks
        ]
        self._host[0]["tokens"] = np.full(request.new_tokens, NO_TOKEN, np.uint32)
        _running.add(self)
        try:
            self._upload()
            if self._pause == self.reused:
                self._go_on()
            else:
                self._launch(self.reused)
        except BaseException:
            self._end(HOST_ABORT)
            raise

    @property
    def _pause(self) -> int | None:
        """The tokens after which the launch that is running ends, unless it is the last."""
        return self._pauses[0] if self._pauses else None

    def _upload(self) -> None:
        for memory, host, addresses in zip(self._backend.device.ranks, self._host, self._addresses, strict=True):
            addresses["prompt"] = memory.put(self._prompt[self.reused :].copy())
            addresses["eos"] = memory.put(np.array(self._request.eos, np.int32))
            for name, array in host.items():
                if array.size:
                    host[name], addresses[name] = memory.share(array)

    def _launch(self, begin: int) -> None:
        backend, request, sampling = self._backend, self._request, self._request.sampling
        length, width = len(self._prompt), backend.manifest.step_tokens
        logits = () if self._pause else self._logits
        unscored = (self._pause or (begin if logits else length - 1)) - begin
        wide = unscored if min(unscored, width) > 1 else 0
        first, wide_steps = begin + wide, -(-wide // width)
        self._wide, self._host[0]["stop"][1] = range(begin, first), 0
        steps = backend.narrow_steps = (self._pause or length + max(request.new_tokens - 1, 0)) - first
        common = {
            "seed": sampling.seed,
            "wide_tokens": wide,
            "first_pos": first,
            "prompt_length": length - first,
            "steps": steps,
            "eos_count": len(request.eos),
            "top_k": sampling.top_k if sampling.top_k < backend.manifest.vocab else 0,
            "first_tag": backend.take_tags(wide_steps + steps) + wide_steps,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "peers": tuple(addresses["inbox"] for addresses in backend.addresses),
        }
        launches = []
        for rank, own in enumerate(self._addresses):
            own = own | {"prompt": own["prompt"] + 4 * (first - self.reused), "logits": logits[rank] if logits else 0}
            launches.append(Launch(**backend.addresses[rank], **own, **common, state=self._held.state[rank], rank=rank))
        backend.device.launch(launches)

    def _go_on(self) -> None:
        fed = self._pauses.pop(0)
        if not self._logits:
            self._backend.sequences.take_snapshot(self._held, self._prompt[:fed])
        self._launch(fed)

    def _faults(self) -> NDArray[Any]:
        return np.stack([host["faults"] for host in self._host])

    def next_token(self) -> int | None:
        while True:
            with self._lock:
                slot = self._host[0]["tokens"][self._count : self._count + 1]
                if slot.size and slot[0] != NO_TOKEN:
                    self._count += 1
                    return int(slot[0])
                if self not in _running:
                    break
                try:
                    ended = self._backend.device.wait(slot)
                    if ended and self._pause and not self._stopping and not self._faults()["step"].any():
                        self._backend.device.join()
                        ended = False
                        self._go_on()
                except KogcError:  # one rank has failed, and the others are waiting for it
                    self._end(HOST_ABORT)
                    raise
                if ended or self._stopping:
                    self._end(HOST_STOP)
        if (faults := self._faults())["step"].any():
            raise first_fault(self._backend.manifest, faults)
        return None

    def stop(self) -> bool:
        self._stopping = True
        with self._lock:
            if self in _running:
                self._end(HOST_STOP)
            return self._is_cut_short(self._made())

    def _made(self) -> NDArray[np.int32]:
        tokens = self._host[0]["tokens"]
        return np.asarray(tokens[tokens != NO_TOKEN], np.int32)

    def _is_cut_short(self, made: NDArray[np.int32]) -> bool:
        return len(made) < self._request.new_tokens and not (len(made) and made[-1] in self._request.eos)

    def _end(self, how: int) -> None:
        for host in self._host:
            host["stop"][0] = how
        try:
            self._backend.device.join()
        finally:
            self._host = [{name: array.copy() for name, array in host.items()} for host in self._host]
            _running.discard(self)
        for memory, addresses in zip(self._backend.device.ranks, self._addresses, strict=True):
            while addresses:
                memory.free(addresses.popitem()[1])
        if how == HOST_STOP and not self._logits and not self._faults()["step"].any():
            self._keep()

    def _keep(self) -> None:
        """A step that is told to stop has taken its tokens, and gives none."""
        sequences, wide = self._backend.sequences, self._wide
        if len(made := self._made()):
            fed = made if self._is_cut_short(made) else made[:-1]
            sequences.keep(self._held, np.concatenate([self._prompt, fed]), exact=True)
        elif wide:
            read = wide.start + int(self._host[0]["stop"][1]) * self._backend.manifest.step_tokens
            sequences.keep(self._held, self._prompt[: min(read, wide.stop)], exact=read < wide.stop)


@atexit.register
def _stop_all() -> None:
    for run in list(_running):
        run.stop()
