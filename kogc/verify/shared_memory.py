"""The verifier's checks on a block's shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from kogc.base.errors import ScheduleFault
from kogc.ir import ops
from kogc.ir.graph import Node, cache_of
from kogc.ir.phases import (
    SPILLED,
    Append,
    Attention,
    Choose,
    Compute,
    Epilogue,
    Key,
    LoadState,
    Local,
    Multiply,
    Phase,
    Receive,
    ReceiveNormed,
    ReceiveRows,
    SelectRows,
    SignalRoute,
    Step,
    Store,
    Sync,
)
from kogc.ir.schedule import Schedule  # fmt: skip


def overlap(a: Local, b: Local) -> bool:
    return a.offset < b.offset + b.bytes and b.offset < a.offset + a.bytes


def check_shared_memory(schedule: Schedule) -> None:
    """Replay each phase: whatever is read was written, is still there, and has been through a barrier."""
    target = schedule.target
    if schedule.local_bytes + (schedule.ring_bytes if target.producer_warps else 0) > target.shared_bytes:
        raise ScheduleFault("shared memory does not fit")
    held: dict[tuple[Key, bool], Local] = {}  # by key, and whether it is the kept copy
    rows: dict[Node, tuple[int, ...]] = {}
    for phase in schedule.phases:
        held = {
            key: at for key, at in held.items() if key[1] or (key[0] in phase.inherited and phase.locals[key[0]] == at)
        }
        unseen, in_use, registers = set[tuple[Key, bool]](), list[Local](), set[Node]()
        for step in phase.steps:
            if isinstance(step, Sync):
                unseen, in_use = set(), []
            reads, writes = _accesses(schedule, phase, step, registers)
            for key in reads:
                if key not in held or key in unseen:
                    cause = (
                        "with no barrier since its write"
                        if key in held
                        else "after early buffer reuse, or with no producer"
                    )
                    name = key[0] if isinstance(key[0], str) else schedule.graph.name(key[0])
                    raise ScheduleFault(f"`{phase.title}` reads its block's `{name}` {cause}")
                in_use.append(held[key])
            places = {key: schedule.resident[key[0]] if key[1] else phase.locals[key[0]] for key in writes}  # type: ignore[index]
            if any(overlap(*pair) for pair in combinations(places.values(), 2)):
                raise ScheduleFault(f"early buffer reuse: two buffers of one step of `{phase.title}` overlap")
            for key, local in places.items():
                _check_place(schedule, phase, key[0], local)
                if any(overlap(local, other) for other in in_use):
                    raise ScheduleFault(
                        f"early buffer reuse: `{phase.title}` writes shared memory that is still in use"
                    )
                held = {other: place for other, place in held.items() if not overlap(local, place)} | {key: local}
                unseen.add(key)
                in_use.append(local)
            _check_own_rows(phase, step, rows)
        if [task.block for task in phase.partition.tasks] != list(range(target.blocks)):  # some blocks did not receive
            held = {key: local for key, local in held.items() if key[1] or key[0] in phase.inherited}


def _check_place(schedule: Schedule, phase: Phase, key: Key, local: Local) -> None:
    if local.offset + local.bytes > (SPILLED + schedule.spill.stride if local.is_spilled else schedule.local_bytes):
        raise ScheduleFault(f"a buffer of `{phase.title}` lies outside shared memory, or its block's spill area")
    # Matrix units, the atomics that count, and a producer that reads a route all reach shared memory alone.
    routes = (step.route for step in phase.steps if isinstance(step, SignalRoute))
    if local.is_spilled and key in ("operand", "selection", "tally", *routes):
        raise ScheduleFault(f"`{phase.title}` spills a buffer that must be in shared memory")


def _check_own_rows(phase: Phase, step: Step, rows: dict[Node, tuple[int, ...]]) -> None:
    if isinstance(step, ReceiveRows):
        most = max(task.rows[step.row_set].length for task in phase.partition.tasks)
        if phase.locals[step.node].axes[-1].size < most:
            raise ScheduleFault(f"`{phase.title}` receives more rows than its buffer holds")
    if isinstance(step, Epilogue | Choose):
        bounds = phase.partition.bounds[step.row_set if isinstance(step, Epilogue) else 0]
        if any(rows[node] != bounds for node in (step.reused if isinstance(step, Epilogue) else [step.logits])):
            raise ScheduleFault(f"`{phase.title}` reuses rows that another block kept")
        if isinstance(step, Epilogue):
            rows |= dict.fromkeys(step.keeps, bounds)


def _accesses(
    schedule: Schedule, phase: Phase, step: Step, registers: set[Node]
) -> tuple[list[tuple[Key, bool]], list[tuple[Key, bool]]]:
    def leaves(*nodes: Node) -> Iterator[tuple[Key, bool]]:
        for node in nodes:
            if node in phase.locals or isinstance(
                node.op, ops.Dot | ops.Attend | ops.LogSumExp | ops.Relay | ops.State | ops.Published
            ):
                yield node, False
            elif node in schedule.resident and schedule.resident[node].axes:
                yield node, True
            elif node not in registers:
                yield from leaves(*node.inputs)

    match step:
        case Receive():
            return [], [(node, False) for node in step.nodes]
        case Store(node) | Append(node):
            return list(leaves(node.inputs[1])), []
        case ReceiveNormed():
            return [], [(step.gained, False), (step.squares, False)]
        case SelectRows():
            return [], [("picks", False), ("selection", False)]
        case ReceiveRows(node) | LoadState(node):
            return [], [(node, False)]
        case Compute(node):
            reads = list(leaves(*node.inputs))
            if node in phase.locals or (node in schedule.resident and schedule.resident[node].axes):
                return reads, [(node, node not in phase.locals)]
            registers.add(node)
            return reads, []
        case Multiply():
            reads = [*leaves(*[step.operand] * (not step.direct)), *([(step.route, True)] if step.route else [])]
            return reads, [("operand", False), ("products", False)]
        case SignalRoute(route):
            return [(route, True)], []
        case Attention(node) if isinstance(node.op, ops.Search):
            return list(leaves(node.inputs[0], *node.inputs[2:])), [("partials", False)]
        case Attention(node):
            return [*leaves(*node.inputs[:3]), *[("picks", False)] * (cache_of(node).picks > 0)], [("partials", False)]
        case Epilogue():
            reads = [*leaves(*step.outside()), *((node, True) for node in step.reused)]
            reads += [("products", False)] if isinstance(step.chain[0].op, ops.Dot) else []
            return reads, [(node, True) for node in step.keeps]
        case Choose():
            return [(step.logits, True)], [("tally", False)]
    return [], []
