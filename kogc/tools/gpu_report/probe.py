"""Builds and runs probe.h: bandwidth, and the time of a round of hand-offs with and without it."""

from __future__ import annotations

import contextlib
import enum
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kogc.abi.declarations import Declarations
from kogc.abi.structs import END, SEGMENT, Launch
from kogc.api.devices import open_device
from kogc.base.errors import KogcError
from kogc.codegen.config import config_text, target_constants
from kogc.codegen.headers import bundle, joined
from kogc.ir.sizes import RESERVED_BYTES
from kogc.runtime.device import Device, Program
from kogc.target import Target
from kogc.toolchain import compiled, toolchain_for
from kogc.tools.gpu_report.plan import Plan

_HEADER = Declarations("templates/gpu/probe.h")
POLL_BYTES = 8  # a wide word
MOST_WORDS, _CHUNK_BYTES = _HEADER.constant("MOST_WORDS"), _HEADER.constant("CHUNK_BYTES")
_LEAST_SLOT, _MOST_SLOTS = 4096, 32
_WARPS = 4  # that empty the ring, and as many that poll: a CDNA block holds no more
_SEGMENTS_BYTES = 1 << 16
_UPLOAD_BYTES = 32 << 20
_ORDER, _TIMES = np.dtype(_HEADER.fields("Order")), np.dtype(_HEADER.fields("Times"))


class Kind(enum.IntEnum):
    BARRIER, LOAD, HANDOFF, LINK = map(_HEADER.constant, ("BARRIER", "LOAD", "HANDOFF", "LINK"))
    LONE_LOAD = _HEADER.constant("LONE_LOAD")  # only the first block polls


class Reading(NamedTuple):
    gb_s: float  # of one GPU
    round_us: float
    covered: bool  # weights streamed until the rounds had ended


def build(target: Target, flight_bytes: int) -> Program:
    slot = min(target.slot_bytes, max(_LEAST_SLOT, flight_bytes // 2))
    ring = min(target.ring_bytes, _MOST_SLOTS * slot)
    target = replace(target, flight_bytes=flight_bytes, slot_bytes=slot, consumer_warps=_WARPS)
    constants = target_constants(target) | {"RING_BYTES": ring}
    config, toolchain = config_text(constants | {"STEP_TOKENS": 1, "ROUTES": 0}), toolchain_for(target)
    source = joined(bundle('#include "probe.h"\n', config, target))
    files, needs = compiled(source.encode("ascii"), target), toolchain.needs(target)
    launched = replace(target, consumer_warps=2 * _WARPS)
    return Program(launched, files[toolchain.SOURCE], files[toolchain.BINARY], needs, RESERVED_BYTES + ring, 0)


class Probe:
    def __init__(self, device: Device, target: Target, plan: Plan) -> None:
        self._device, self._blocks, self._plan, self._tag = device, target.blocks, plan, 1
        share = max(plan.buffer_bytes // target.blocks // _CHUNK_BYTES, 1) * _CHUNK_BYTES
        starts = range(_SEGMENTS_BYTES, end := _SEGMENTS_BYTES + share * target.blocks, share)
        walks = np.zeros((target.blocks, 2), SEGMENT)  # each block's share, and the end of its step
        walks["offset"][:, 0], walks["pieces"], walks["kind"][:, 1] = starts, 1, END
        walks["bytes"][:, 0] = walks["span"][:, 0] = share
        noise = np.random.default_rng(0).integers(256, size=min(_UPLOAD_BYTES, end), dtype=np.uint8)
        self._addresses: list[dict[str, int]] = []
        for memory in device.ranks:
            streams = memory.zeros(end)
            for at in range(0, end, noise.size):  # memory may move zeros faster than weights
                memory.write(streams, at, noise[: end - at])
            memory.write(streams, 0, walks.reshape(-1).view(np.uint8))
            self._addresses.append(
                {
                    "streams": streams,
                    "tables": memory.zeros(_ORDER.itemsize),
                    "channels": memory.zeros(16 * MOST_WORDS),
                    "peer_buffer": memory.peer_buffer(16 * target.blocks * target.ranks),
                    "logits": memory.zeros(_TIMES.itemsize * target.blocks),
                    "stop": memory.share(np.zeros(1, np.uint32))[1],
                }
            )

    def stream(self) -> float:
        """GB/s, with nothing else going on."""
        return statistics.median(self._launch(Kind.BARRIER, 0, 0, True).gb_s for _ in range(self._plan.runs))

    def rounds(self, kind: Kind, loaded: bool, words: int = 0) -> float:
        """Microseconds a round, in which each block publishes a share of `words` and polls them all."""
        words, plan = max(words, self._blocks), self._plan
        for count in (plan.rounds, plan.rounds // 8):
            readings = [self._launch(kind, words, count, loaded) for _ in range(plan.runs)]
            if not loaded or plan.method != "measured" or all(each.covered for each in readings):
                return statistics.median(each.round_us for each in readings)
        raise KogcError(f"a round took {readings[0].round_us:,.0f} us, so the weights ran out first")

    def _launch(self, kind: Kind, words: int, rounds: int, loaded: bool) -> Reading:
        device, chunks = self._device, loaded * max(self._plan.streamed_bytes // self._blocks // _CHUNK_BYTES, 1)
        peers, launches = tuple(each["peer_buffer"] for each in self._addresses), []
        for rank, (memory, addresses) in enumerate(zip(device.ranks, self._addresses, strict=True)):
            memory.write(addresses["tables"], 0, np.array([(kind, words, rounds, chunks)], _ORDER).view(np.uint8))
            launches.append(Launch(**addresses, first_tag=self._tag, rank=rank, peers=peers))
        self._tag += 2 * rounds + 1
        device.launch(launches)
        device.join()
        times = np.zeros((len(launches), self._blocks), _TIMES)
        for memory, addresses, out in zip(device.ranks, self._addresses, times, strict=True):
            memory.read(addresses["logits"], out)
        if times["failed"].any():
            raise KogcError(f"a wait in the probe timed out ({kind.name.lower()}, {'loaded' if loaded else 'idle'})")
        own = times[0]  # each GPU has its own clock
        streaming = own["stream_end"].max() - own["stream_start"].min()
        spans = own["rounds_end"] - own["rounds_start"]
        return Reading(
            float(chunks * _CHUNK_BYTES * self._blocks / max(streaming, 1)),
            float(spans[0] if kind == Kind.LONE_LOAD else np.median(spans)) / 1000 / max(rounds, 1),
            bool(np.median(own["stream_end"] - own["rounds_end"]) >= 0),
        )


@contextlib.contextmanager
def opened(target: Target, flight_bytes: int, plan: Plan) -> Iterator[Probe]:
    with contextlib.closing(open_device(build(target, flight_bytes))) as device:
        yield Probe(device, target, plan)
