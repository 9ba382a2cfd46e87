"""A loaded kernel and its memory, as a backend."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.checkpoint import Checkpoint
from kogc.manifest import Manifest
from kogc.runtime.abi import RECORD, TRACED_STEPS
from kogc.runtime.backend import Request
from kogc.runtime.device import Device
from kogc.runtime.pack import Progress, pack
from kogc.runtime.run import Run
from kogc.runtime.sequences import Sequences
from kogc.sampling import Sampling

_LAST_TAG = 2**32 - 1


class KernelBackend:
    def __init__(
        self, device: Device, manifest: Manifest, checkpoint: Checkpoint, progress: Progress, spare_bytes: int = 0
    ) -> None:
        """Each rank may use `spare_bytes` to keep more sequences."""
        self.device, self.manifest, self.next_tag = device, manifest, 1
        self.narrow_steps = 0  # of the last launch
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
            run = Run(self, Request(ids, 0, Sampling(), ()), addresses, first)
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

    def records(self) -> NDArray[Any]:
        """After a traced launch: its last narrow steps' records, as [rank, block, step, phase]."""
        manifest, mail = self.manifest, np.empty(self._mail_bytes(), np.uint8)
        records = mail[manifest.sizes.mail :].view(RECORD).reshape(manifest.target.blocks, TRACED_STEPS, -1)
        order, ranks = np.arange(self.narrow_steps)[-TRACED_STEPS:] % TRACED_STEPS, []
        for memory, addresses in zip(self.device.ranks, self.addresses, strict=True):
            memory.read(addresses["mail"], mail)
            ranks.append(records[:, order])
        return np.stack(ranks)

    def start(self, request: Request) -> Run:
        return Run(self, request)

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
