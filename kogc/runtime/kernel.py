"""Runs requests on a loaded kernel. Between the launch and the last token, Python only reads the results."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.checkpoint import Checkpoint
from kogc.errors import KogcError
from kogc.manifest import Manifest
from kogc.runtime.abi import FAULT, HOST_ABORT, HOST_STOP, NO_TOKEN, RECORD, TRACED_STEPS, Launch
from kogc.runtime.backend import Request
from kogc.runtime.device import Device
from kogc.runtime.faults import time_out
from kogc.runtime.pack import Progress, pack
from kogc.runtime.sequences import Sequences
from kogc.sampling import Sampling

_LAST_TAG = 2**32 - 1
_running: set[_Run] = set()  # keeps a launch's memory alive for as long as its kernel is


class KernelBackend:
    def __init__(
        self, device: Device, manifest: Manifest, checkpoint: Checkpoint, progress: Progress, spare_bytes: int = 0
    ) -> None:
        """Each rank may use `spare_bytes` to keep more sequences."""
        self.device, self.manifest, self.next_tag = device, manifest, 1
        self._close = weakref.finalize(self, device.close)
        self._close.atexit = False  # the process's end frees as much, and a kernel may still be running
        try:
            sizes = manifest.sizes
            streams = [(memory, memory.zeros(sizes.streams)) for memory in device.ranks]
            holders = (
                device.ranks[:1] if manifest.target.vendor == "cpu" else device.ranks
            )  # threads can share one copy
            tables = [(memory, memory.zeros(sizes.tables)) for memory in holders]
            self.addresses = [
                {"streams": address, "tables": tables[rank % len(tables)][1]}
                for rank, (_, address) in enumerate(streams)
            ]
            self.sequences = Sequences(device.ranks, manifest, spare_bytes)
            self._new_mailboxes()
            pack(manifest, checkpoint, streams, tables, progress)
        except BaseException:
            self.close()
            raise

    def logits(self, ids: Sequence[int], first: int = 0) -> NDArray[np.float32]:
        ranks, manifest = self.device.ranks, self.manifest
        parts, addresses = [np.empty((len(ids) - first, manifest.rank_vocab), np.float32) for _ in ranks], list[int]()
        try:
            addresses.extend(memory.zeros(parts[0].nbytes) for memory in ranks)
            run = _Run(self, Request(ids, 0, Sampling(), ()), addresses, first)
            try:
                run.next_token()
            finally:
                run.stop()
            for memory, address, part in zip(ranks, addresses, parts, strict=True):
                memory.read(address, part)
        finally:
            for memory, address in zip(ranks, addresses, strict=False):
                memory.free(address)
        return np.ascontiguousarray(np.hstack(parts)[:, : manifest.vocab]) if parts[1:] else parts[0]

    def mail(self) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """After `logits`: the value in each word of each rank's mailboxes, and whether the last step wrote it."""
        words = np.empty((len(self.addresses), self.manifest.sizes.mail // 8), np.uint64)
        for memory, addresses, out in zip(self.device.ranks, self.addresses, words, strict=True):
            memory.read(addresses["mail"], out)
        return words.astype(np.uint32).view(np.float32), words >> np.uint64(32) == self.next_tag - 1

    def records(self, steps: int) -> NDArray[Any]:
        """After a traced launch of so many steps: its last ones' records, as [rank, block, step, phase]."""
        manifest, mail = self.manifest, np.empty(self._mail_bytes(), np.uint8)
        records = mail[manifest.sizes.mail :].view(RECORD).reshape(manifest.target.blocks, TRACED_STEPS, -1)
        order, ranks = np.arange(steps)[-TRACED_STEPS:] % TRACED_STEPS, []
        for memory, addresses in zip(self.device.ranks, self.addresses, strict=True):
            memory.read(addresses["mail"], mail)
            ranks.append(records[:, order])
        return np.stack(ranks)

    def start(self, request: Request) -> _Run:
        return _Run(self, request)

    def close(self) -> None:
        self._close()

    def take_tags(self, steps: int) -> int:
        """Words that a step skips keep old tags for ever, so the mailboxes are replaced before the count wraps."""
        if self.next_tag + steps > _LAST_TAG:
            self._new_mailboxes()
            self.next_tag = 1
        self.next_tag += steps
        return self.next_tag - steps

    def _mail_bytes(self) -> int:
        """A traced kernel's records follow its mailboxes, so `Launch` is the same for both kinds."""
        manifest, target = self.manifest, self.manifest.target
        records = target.blocks * TRACED_STEPS * len(manifest.phases) if target.traced else 0
        return manifest.sizes.mail + records * RECORD.itemsize

    def _new_mailboxes(self) -> None:
        mail, inbox = self._mail_bytes(), self.manifest.sizes.inbox
        for memory, addresses in zip(self.device.ranks, self.addresses, strict=True):
            for name, make, size in (("mail", memory.zeros, mail), ("inbox", memory.inbox, inbox)):
                stale, addresses[name] = addresses.get(name), make(size) if size else 0
                if stale:
                    memory.free(stale)


class _Run:
    """A request's launch. Where the state is wanted in mid-prompt, another launch comes first, which only feeds it."""

    def __init__(self, backend: KernelBackend, request: Request, logits: Sequence[int] = (), first: int = 0) -> None:
        """`logits` has an address in each rank, for the rows from `first` on."""
        self._backend, self._request, self._logits, self._count = backend, request, logits, 0
        self._prompt, sequences, ranks = np.array(request.prompt, np.int32), backend.sequences, backend.device.ranks
        self._held = sequences.fresh() if logits else sequences.resume(self._prompt, request.new_tokens)
        self.reused = len(self._held.tokens)
        if not logits and sequences.wants_snapshot(self._held, len(self._prompt), request.new_tokens):
            first = len(self._prompt) - 1
        self._pause = first or None  # the tokens after which the launch that is running ends, unless it is the last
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
        steps = (self._pause or length + max(request.new_tokens - 1, 0)) - first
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
        fed, self._pause = self._pause or 0, None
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
            raise time_out(self._backend.manifest, faults)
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
