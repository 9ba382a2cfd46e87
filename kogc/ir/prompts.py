"""The prompt program, which takes a *chunk* of a prompt through the layers, one step after another.

A step is for all of the chunk's tokens, and its values are in global memory. It fills decoding's caches and states from
decoding's packed weights, so it keeps that schedule, and names its phases and products by their numbers.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kogc.ir import ops
from kogc.ir.axes import Axes, Axis, size_of
from kogc.ir.graph import Graph, Node, cache_of
from kogc.ir.instructions import Attention, LoadState
from kogc.ir.places import Local
from kogc.ir.schedule import Schedule

_MOST_TERMS = 16
Part = Literal["tokens", "whole", "areas", "cache"]


class Value(NamedTuple):
    """What a step reads or writes: a node's value for each token; or a state's one; or the workers' own areas.

    Decoding's cache goes by the number of its phase, and has no buffer here.
    """

    of: Node | int
    part: Part = "tokens"


class Access(NamedTuple):
    value: Value
    writes: bool
    by_token: bool  # each token's part is touched only by that token's worker


class Buffer(NamedTuple):
    offset: int
    bytes: int
    each: int  # the bytes of a token, or of a worker, if it is cut so
    peer_buffer: bool = False  # other ranks write it


class Barrier(enum.IntEnum):
    """As in templates/prompt/steps.h."""

    NO_BARRIER = 0
    AMONG_BLOCKS = 1
    AMONG_RANKS = 2


class Slice(NamedTuple):
    """An axis along which a scan's work is independent, as `outer` tasks of `own` each."""

    axis: Axis
    outer: Axis
    own: Axis


@dataclass(frozen=True, eq=False)
class Scan:
    """The ops from some states to their next values. A worker takes a slice of them through the tokens, in order."""

    members: tuple[Node, ...]
    exits: tuple[Node, ...]  # that other steps read
    slices: tuple[Slice, ...]
    locals: Mapping[Node, Local]  # in the worker's area
    in_shared: bool  # that is in shared memory
    nexts: Mapping[Node, Node]  # for each state, the local that has its next value
    memory: int  # if not 0, the states depend on only so many tokens, so runs of those can go side by side

    @property
    def task_axes(self) -> Axes:
        return tuple(each.outer for each in self.slices)

    @property
    def area(self) -> int:
        return max(local.end for local in self.locals.values())

    def own_axes(self, node: Node) -> Axes:
        own = {each.axis: each.own for each in self.slices}
        return tuple(own.get(axis, axis) for axis in node.axes)


class StateCopy(NamedTuple):
    """Between a whole state, and the slices that the tasks of one of decoding's phases keep."""

    state: Node
    phase: int
    kept: LoadState
    loads: bool


Work = Node | Scan | StateCopy


class Step(NamedTuple):
    work: Work
    accesses: tuple[Access, ...]
    barrier: Barrier  # before it

    @property
    def node(self) -> Node:
        """One that stands for it."""
        work = self.work
        return work.members[-1] if isinstance(work, Scan) else work.state if isinstance(work, StateCopy) else work


@dataclass(frozen=True, eq=False)
class PromptModule:
    """The model's steps, or its drafter's."""

    decoding: Schedule
    graph: Graph
    steps: tuple[Step, ...]
    buffers: Mapping[Value, Buffer]

    def attention(self, phase: int) -> Attention:
        return next(each for each in self.decoding.decode.phases[phase].instructions if isinstance(each, Attention))

    def cache(self, phase: int) -> ops.Cached:
        return cache_of(self.attention(phase).node)


class RowTable(NamedTuple):
    """Says where the rows are of a module's product, and of those that are packed alike."""

    module: int
    product: int
    items: int


@dataclass(frozen=True, eq=False)
class PromptProgram:
    tokens: int  # in a chunk
    modules: tuple[PromptModule, ...]
    work_bytes: int
    peer_buffer_bytes: int
    shared_bytes: int
    row_tables: tuple[RowTable, ...]
    first_rows: Mapping[tuple[int, int], int]  # in those tables, by the module's number and the product's
    rows: int  # in all of them


def is_long(node: Node) -> bool:
    """Lanes share such a reduction. A shorter one is written out term by term."""
    return isinstance(node.op, ops.Reduce) and size_of(node.op.over) > _MOST_TERMS
