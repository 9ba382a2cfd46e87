"""The verifier's checks on a block's shared memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Literal

from kogc.base.errors import ScheduleFault
from kogc.ir import ops
from kogc.ir.graph import Node, cache_of
from kogc.ir.instructions import (
    Append,
    Attention,
    Compute,
    Epilogue,
    FreshRow,
    Instruction,
    LoadState,
    MatMul,
    Receive,
    ReceiveRows,
    Rejoin,
    Sample,
    SelectRows,
    SignalRoute,
    Store,
    Sync,
    is_in_first_warp,
)
from kogc.ir.phases import Phase
from kogc.ir.places import FRESH_ROWS, SPILLED, Key, Local
from kogc.ir.schedule import Program, Schedule
from kogc.ir.sizes import RESERVED_BYTES, dispatch_table_bytes
from kogc.verify.turns import check_turns, overlap

_Buffer = tuple[Key, Literal["local", "resident", "experts"]]
_Writer = Literal["block", "first warp", "synced"]  # the last is the first warp, whose lanes have met since


def check_shared_memory(schedule: Schedule, program: Program) -> None:
    """Replay each phase: whatever is read was written, is still there, and has been through a barrier.

    One token stands for all, so what outlives a turn must have a copy for each, which no other turn touches.
    """
    target = schedule.target
    if program.local_bytes + (program.ring_bytes if target.producer_warps else 0) > target.shared_bytes:
        raise ScheduleFault("shared memory does not fit")
    if any(local.copies != program.tokens for local in program.resident.values()):
        raise ScheduleFault("early buffer reuse: a token keeps a value over another token's")
    replay = _Replay(schedule, program)
    for phase in program.phases:
        replay.run(phase)


class _Replay:
    def __init__(self, schedule: Schedule, program: Program) -> None:
        self.schedule, self.program = schedule, program
        self.held: dict[_Buffer, Local] = {}  # intact in every block
        self.rows: dict[Node, tuple[int, ...]] = {}
        self.tables = set(program.experts.values()) if program.tokens > 1 else set[Local]()
        self.unseen: dict[_Buffer, _Writer] = {}  # what was written since the last barrier
        self.in_use: list[Local] = []
        self.running_on = set[int]()  # blocks whose last task ended without a barrier
        self.carried: tuple[dict[_Buffer, _Writer], list[Local]] = {}, []  # and what those have pending

    def run(self, phase: Phase) -> None:
        self._forget(lambda key, local: False)
        blocks, registers = {task.block for task in phase.partition.tasks}, set[Node]()
        unseen, in_use = self.carried if blocks & self.running_on else ({}, [])
        self.unseen, self.in_use, self.lasting = dict(unseen), [*in_use], list[Local]()
        check_turns(self.schedule.target, self.program, phase, functools.partial(_own_buffers, self.program, phase))
        for instruction in phase.instructions:
            if instruction == Sync(in_warp=True):
                self.unseen = {buffer: by if by == "block" else "synced" for buffer, by in self.unseen.items()}
            elif isinstance(instruction, Sync):
                self.unseen, self.in_use = {}, []
            elif isinstance(instruction, Rejoin):
                self._forget(lambda key, local: key == FRESH_ROWS or local.copies == self.program.tokens)
                self.unseen, self.in_use, registers = {}, [], set()
            reads, writes = _accesses(self.program, phase, instruction, registers)
            if isinstance(instruction, SignalRoute) and self.program.tokens > 1:  # it starts and ends with a barrier
                self.unseen, self.in_use = {}, []
                self._touch(phase, reads, [(instruction.route, "experts")])
                self.unseen = {}
            elif isinstance(instruction, MatMul) and phase.sharing != "apart":
                self._touch(phase, reads, [(key, kind) for key, kind in writes if key == "operand"])
                self._forget(lambda key, local: local.copies > 1 or key == "operand")
                self.unseen, self.in_use, registers = {}, [], set()
                self._touch(phase, [("operand", "local")], [(key, kind) for key, kind in writes if key != "operand"])
                self.unseen, self.in_use = {}, []
            else:
                axes = self._place(phase, writes[0]).axes if writes else None
                self._touch(phase, reads, writes, is_in_first_warp(instruction, axes, self.schedule.target.warp_lanes))
            _check_own_rows(phase, instruction, self.rows)
        self.running_on -= blocks
        if phase.runs_on:
            if not phase.partition.is_single:
                raise ScheduleFault(f"`{phase.title}` has no barrier between a block's tasks")
            unseen, in_use = self.carried if self.running_on else ({}, [])
            self.carried = {**unseen, **dict.fromkeys(self.unseen, "block")}, [*in_use, *self.in_use, *self.lasting]
            self.running_on |= blocks

    def _forget(self, stays: Callable[[Key, Local], bool]) -> None:
        self.held = {buffer: at for buffer, at in self.held.items() if buffer[1] != "local" or stays(buffer[0], at)}

    def _touch(self, phase: Phase, reads: list[_Buffer], writes: list[_Buffer], in_warp: bool = False) -> None:
        for buffer in reads:
            if buffer not in self.held or (buffer in self.unseen and not (in_warp and self.unseen[buffer] == "synced")):
                lost = "after early buffer reuse, or with no producer"
                name = buffer[0] if isinstance(buffer[0], str) else self.schedule.graph.name(buffer[0])
                cause = "with no barrier since its write" if buffer in self.held else lost
                raise ScheduleFault(f"`{phase.title}` reads its block's `{name}` {cause}")
            # A later task, or a later token, reads a resident value again.
            (self.in_use if buffer[1] == "local" else self.lasting).append(self.held[buffer])
        places = {buffer: self._place(phase, buffer) for buffer in writes}
        if any(overlap(*pair) for pair in combinations(places.values(), 2)):
            raise ScheduleFault(f"early buffer reuse: two buffers of one instruction of `{phase.title}` overlap")
        for buffer, local in places.items():
            # Producers may read a dispatch table until the next one is made.
            if any(overlap(local, other) for other in (*self.in_use, *self.lasting)) or (
                buffer[1] != "experts" and any(overlap(local, table) for table in self.tables)
            ):
                raise ScheduleFault(f"early buffer reuse: `{phase.title}` writes shared memory that is still in use")
            self.held = {other: at for other, at in self.held.items() if not overlap(local, at)} | {buffer: local}
            self.unseen[buffer] = "first warp" if in_warp else "block"
            self.in_use.append(local)

    def _place(self, phase: Phase, buffer: _Buffer) -> Local:
        (key, kind), program = buffer, self.program
        if kind == "local" or isinstance(key, str):
            local = phase.locals[key]
        else:
            local = (program.resident if kind == "resident" else program.experts)[key]
            if kind == "experts" and local.bytes < dispatch_table_bytes(program.tokens, key.size):
                raise ScheduleFault(f"`{phase.title}` makes a dispatch table in too little room")
        end = SPILLED + program.spill_bytes if local.is_spilled else program.local_bytes
        if local.offset < RESERVED_BYTES or local.end > end:
            raise ScheduleFault(f"a buffer of `{phase.title}` lies outside shared memory, or its block's spill area")
        # Matrix units, the atomics that count, and a producer that reads a route all reach shared memory alone.
        if local.is_spilled and (key in ("operand", "selection", "tally") or key in program.experts):
            raise ScheduleFault(f"`{phase.title}` spills a buffer that must be in shared memory")
        return local


def _own_buffers(program: Program, phase: Phase, turn: Sequence[Instruction]) -> set[Key]:
    """Those of the phase's own that some instructions touch."""
    registers = set[Node]()
    touched = (buffer for each in turn for some in _accesses(program, phase, each, registers) for buffer in some)
    return {key for key, kind in touched if kind == "local" and key in phase.locals}


def _check_own_rows(phase: Phase, instruction: Instruction, rows: dict[Node, tuple[int, ...]]) -> None:
    if isinstance(instruction, ReceiveRows) and not instruction.total:
        most = max(task.rows[instruction.row_set].length for task in phase.partition.tasks)
        if phase.locals[instruction.node].axes[-1].size < most:
            raise ScheduleFault(f"`{phase.title}` receives more rows than its buffer holds")
    if isinstance(instruction, Epilogue | Sample):
        bounds = phase.partition.bounds[instruction.row_set if isinstance(instruction, Epilogue) else 0]
        if any(
            rows[node] != bounds
            for node in (instruction.reused if isinstance(instruction, Epilogue) else [instruction.logits])
        ):
            raise ScheduleFault(f"`{phase.title}` reuses rows that another block kept")
        if isinstance(instruction, Epilogue):
            rows |= dict.fromkeys(instruction.keeps, bounds)


def _accesses(
    program: Program, phase: Phase, instruction: Instruction, registers: set[Node]
) -> tuple[list[_Buffer], list[_Buffer]]:
    def leaves(*nodes: Node) -> Iterator[_Buffer]:
        for node in nodes:
            if node in phase.locals or isinstance(
                node.op, ops.Dot | ops.Attend | ops.LogSumExp | ops.Relay | ops.State | ops.Published
            ):
                yield node, "local"
            elif node in program.resident and program.resident[node].axes:
                yield node, "resident"
            elif node not in registers:
                yield from leaves(*node.inputs)

    match instruction:
        case Receive():
            return [], [(node, "local") for node in instruction.nodes]
        case Store(node) | Append(node):
            return list(leaves(node.inputs[1])), []
        case ReceiveRows(total=Node() as total):
            registers.add(total)
            return [], []
        case SelectRows():
            return [], [("picks", "local"), ("selection", "local")]
        case ReceiveRows(node) | LoadState(node):
            return [], [(node, "local")]
        case Compute(node):
            reads = list(leaves(*node.inputs))
            if node in phase.locals or (node in program.resident and program.resident[node].axes):
                return reads, [(node, "local" if node in phase.locals else "resident")]
            registers.add(node)
            return reads, []
        case MatMul():
            reads = list(leaves(*instruction.evaluated))
            reads += [(instruction.route, "experts" if program.tokens > 1 else "resident")] if instruction.route else []
            return reads, [(area, "local") for area in instruction.areas]
        case SignalRoute(route):
            return [(route, "resident")], []
        case Attention(node) if isinstance(node.op, ops.Search):
            return list(leaves(node.inputs[0], *node.inputs[2:])), [("partials", "local")]
        case FreshRow(node):
            return list(leaves(*node.inputs[1:3])), [(FRESH_ROWS, "local")]
        case Attention(node) if phase.spread:
            return [*leaves(node.inputs[0]), (FRESH_ROWS, "local")], [("partials", "local")]
        case Attention(node):
            picks: list[_Buffer] = [("picks", "local")] if cache_of(node).picks else []
            return [*leaves(*node.inputs[:3]), *picks], [("partials", "local")]
        case Epilogue():
            reads = [*leaves(*(node for node in instruction.outside() if node not in instruction.early))]
            reads += [each for each in leaves(*instruction.early) if each[1] == "resident"]  # read as a turn starts
            reads += [(node, "resident") for node in instruction.reused]
            reads += [("products", "local")] if isinstance(instruction.chain[0].op, ops.Dot) else []
            return reads, [(node, "resident") for node in instruction.keeps]
        case Sample():
            return [(instruction.logits, "resident")], [
                (area, "local") for area in ("tally", "logits") if area in phase.locals
            ]
    return [], []
