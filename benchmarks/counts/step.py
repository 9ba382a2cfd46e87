"""Follows one decoding step through a kernel, and adds up the slowest warp's work between each two barriers."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from counts.amd import AmdKernel
from counts.machine import CHANNELS, INPUTS, OTHERS, PEER_BUFFER, TAG, Kernel, Memory, Symbol, Unknown, Work
from counts.nvidia import NvidiaKernel
from kogc.abi.manifest import Manifest
from kogc.abi.sampling import Sampling
from kogc.abi.structs import Launch
from kogc.runtime.steps import Steps, slots_of


class Count(NamedTuple):
    instructions: int = 0
    barriers: int = 0
    loads: int = 0
    cycles: int = 0


def total(counts: Sequence[Count]) -> Count:
    return Count(*map(sum, zip(*counts, strict=True)))


class Token(NamedTuple):
    phases: list[Count]
    first_warp: Count  # that warp's own work in the whole step
    megahertz: int


def count_token(folder: Path, manifest: Manifest, position: int) -> Token:
    """Of a block that has, in each phase, the tasks of that phase's busiest block."""
    target = manifest.target
    kernel = (NvidiaKernel if target.vendor == "nvidia" else AmdKernel)(folder, target)
    for name, first in kernel.symbols.items():
        if name.startswith("FIRST_TASK_"):
            _give_the_busiest_tasks(kernel.image, first, kernel.symbols.get(name.replace("FIRST_TASK", "TASKS", 1)))
    tables = kernel.symbols["PROGRAM_DECODE"], kernel.symbols["TASKS_CHOOSE"]
    return walk(kernel, target.consumer_warps, *_launch(manifest, position), manifest.programs[0].phases, *tables)


def _give_the_busiest_tasks(image: bytearray, first: Symbol, tasks: Symbol | None) -> None:
    bounds = np.frombuffer(image, np.int32, first.bytes // 4, first.offset)
    rows = np.zeros(bounds[-1], np.int64)
    # A task is an item, and then a begin, a count and a base for each set of rows. Compilers drop an unread table.
    if tasks:
        rows += np.frombuffer(image, np.int32, tasks.bytes // 4, tasks.offset).reshape(len(rows), -1)[:, 2::3].sum(1)
    block = max(
        range(len(bounds) - 1), key=lambda b: (bounds[b + 1] - bounds[b], rows[bounds[b] : bounds[b + 1]].sum())
    )
    bounds[:2] = bounds[block : block + 2].copy()


def _launch(manifest: Manifest, position: int) -> tuple[bytes, bytes]:
    """The kernel's argument, and what it points to: two greedy steps, of which the second only has to begin."""
    steps = Steps(manifest)
    steps.add(slots_of(steps.sequence([0], Sampling()), position, [1]), samples=True, further=1)
    tables = steps.tables(0)
    pointers = [name for name, kind in Launch._fields_ if kind is ctypes.c_uint64 and name != "logits"]
    addresses = {name: OTHERS + (number << 40) for number, name in enumerate(pointers)}
    addresses |= dict(zip(tables, accumulate((each.nbytes for each in tables.values()), initial=INPUTS), strict=False))
    addresses |= {"channels": CHANNELS, "peer_buffer": PEER_BUFFER}
    launch = Launch(**addresses, range_count=1, first_tag=TAG, peers=(PEER_BUFFER,) * manifest.tp)
    return bytes(launch), b"".join(each.tobytes() for each in tables.values())


def walk(
    kernel: Kernel, warps: int, argument: bytes, inputs: bytes, phases: int, program: Symbol, sampling: Symbol
) -> Token:
    """A phase starts as its row of the program is read, and the last as its task is.

    An interval between two barriers counts for the phase in which it ends. The count stops as the second step begins.
    """
    phase, steps = -1, 0

    def on_table(offset: int) -> None:
        nonlocal phase, steps
        if 0 <= offset - sampling.offset < sampling.bytes and phase >= 0:
            phase = phases - 1
        elif 0 <= offset - program.offset < program.bytes:
            row = (offset - program.offset) // (program.bytes // phases)
            steps, phase = steps + (row == 0 and phase != 0), row

    memory, works = Memory(bytes(kernel.image), argument, inputs, on_table), [Work() for _ in range(warps)]
    running = [kernel.warp(number, memory, work) for number, work in enumerate(works)]
    intervals, own = [list[Count]() for _ in range(phases)], list[Count]()
    with np.errstate(all="ignore"):
        while steps < 2:
            before = [replace(work) for work in works]
            if any(next(warp, True) for warp in running):
                raise Unknown("a warp ended before its second step")
            done = np.array([*map(astuple, works)]) - [*map(astuple, before)]
            if steps == 1:
                instructions, loads, cycles = done.max(0).tolist()
                intervals[phase].append(Count(instructions, 1, loads, cycles))
                own.append(Count(int(done[0, 0]), 1, *done[0, 1:].tolist()))
            loads, cycles = max(work.loads for work in works), max(work.cycles for work in works)
            for work in works:
                work.loads, work.cycles = loads, cycles
    return Token([total([Count(), *each]) for each in intervals], total(own), kernel.megahertz)
