"""Lists a module's steps, with what each reads and writes, and the barriers that those need."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from kogc.ir import ops
from kogc.ir.graph import Graph, Node
from kogc.ir.instructions import LoadState
from kogc.ir.prompts import Access, Barrier, Scan, StateCopy, Step, Value, Work
from kogc.ir.schedule import Schedule
from kogc.passes.paths import closure
from kogc.schedule.prompts.scans import in_order, scan_of
from kogc.schedule.prompts.storing import choose_stored

_Listed = tuple[Work, list[Access]]


def steps_of(schedule: Schedule, graph: Graph) -> tuple[Step, ...]:
    groups, listed = in_order(graph), list[_Listed]()
    stored, held = choose_stored(graph, groups)
    kept: dict[ops.Op, list[tuple[int, LoadState]]] = {}
    for number, phase in enumerate(schedule.decode.phases):
        for each in (each for each in phase.instructions if isinstance(each, LoadState)):
            kept.setdefault(each.node.op, []).append((number, each))
    for group in groups:
        if group[1:]:
            listed += _scanning(scan_of(graph, group, held, schedule.target), kept, stored)
        elif group[0] in stored and not isinstance(group[0].op, ops.Carry):
            listed.append((group[0], list(_accesses(group[0], stored))))
    return tuple(_with_barriers(listed))


def is_sent(value: Value) -> bool:
    """Whether other ranks write it."""
    return isinstance(value.of, Node) and isinstance(value.of.op, ops.Terms | ops.Total | ops.Exchange)


def _value_of(node: Node) -> Value:
    if isinstance(node.op, ops.Append):
        return Value(node.op.phase, "cache")
    return Value(node, "whole" if isinstance(node.op, ops.Window | ops.Sorted) else "tokens")


def _sources(inputs: Iterable[Node], stored: Collection[Node]) -> list[Value]:
    found = closure(inputs, lambda node: () if node in stored else node.inputs)
    return [_value_of(node) for node in sorted(found, key=lambda node: node.id) if node in stored]


def _accesses(node: Node, stored: Collection[Node]) -> Iterator[Access]:
    by_token = not isinstance(node.op, ops.Product | ops.Flash | ops.Sorted)
    for value in _sources(node.inputs, stored):
        yield Access(value, False, by_token and value.part == "tokens" and not isinstance(node.op, ops.Total))
    own = _value_of(node)
    yield Access(own, True, by_token and own.part == "tokens" and not is_sent(own))
    if isinstance(node.op, ops.Window):
        yield Access(Value(node.op.phase, "cache"), False, False)
    if isinstance(node.op, ops.Picks):
        yield Access(Value(node, "areas"), True, False)


def _scanning(
    scan: Scan, kept: dict[ops.Op, list[tuple[int, LoadState]]], stored: Collection[Node]
) -> Iterator[_Listed]:
    """Any phase's tasks have all of a state between them, but every phase's must get it back."""
    wholes = [Value(state, "whole") for state in scan.nexts]
    for state, whole in zip(scan.nexts, wholes, strict=True):
        yield StateCopy(state, *kept[state.op][0], True), [Access(whole, True, False)]
    outside = {source for node in scan.members for source in node.inputs}.difference(scan.members)
    written = [*wholes, *map(Value, scan.exits), *[Value(scan.members[0], "areas")] * (not scan.in_shared)]
    reads = [Access(value, False, False) for value in (*wholes, *_sources(outside, stored))]
    yield scan, [*reads, *(Access(value, True, False) for value in written)]
    for state, whole in zip(scan.nexts, wholes, strict=True):
        yield from ((StateCopy(state, *each, False), [Access(whole, False, False)]) for each in kept[state.op])


def _with_barriers(listed: Iterable[_Listed]) -> Iterator[Step]:
    recent: dict[Value, list[Access]] = {}  # since the last barrier
    on_their_way = set[Value]()
    for work, accesses in listed:
        pairs = ((own, other) for own in accesses for other in recent.get(own.value, ()))
        barrier = Barrier(any((a.writes or b.writes) and not (a.by_token and b.by_token) for a, b in pairs))
        if any(access.value in on_their_way for access in accesses):
            barrier, on_their_way = Barrier.AMONG_RANKS, set()
        recent = {} if barrier else recent
        for access in accesses:
            recent.setdefault(access.value, []).append(access)
        on_their_way.update(access.value for access in accesses if access.writes and is_sent(access.value))
        yield Step(work, tuple(accesses), barrier)
