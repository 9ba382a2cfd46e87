"""What a block does for a task and a token, and what each instruction waits for, publishes and allows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kogc.abi.layout import Layout
from kogc.abi.structs import MOST_DRAFTS
from kogc.ir import ops
from kogc.ir.axes import SLICE, Axes, size_of
from kogc.ir.graph import Node, cache_of
from kogc.ir.places import Channel, Key
from kogc.target import Target

MOST_TERMS = 8
MOST_EXCHANGED_TERMS = 16


@dataclass(frozen=True)
class Receive:
    """Wait for the task's slice of published values. One round of polls brings all.

    A sum over a router's slices is added up as its terms arrive.
    """

    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class ReceiveRows:
    """Wait for a published value on the task's own rows alone. Its local's last axis counts those rows.

    With a `total`, which is its sum over the ranks, it has no local: each row's thread adds up that row's terms.
    """

    node: Node
    row_set: int
    axes: Axes  # the rows', which are the channel's last
    total: Node | None = None


@dataclass(frozen=True)
class Compute:
    """Evaluate a small op, with whatever feeds it and is not stored. A node with no local stays in a register."""

    node: Node
    is_table: bool = False  # a copy of a weight's slice, whose loads can be in flight with the phase's polls


class Norm(NamedTuple):
    """An operand that is `value * gain * scale`, where the scale follows from the sum of the value's squares."""

    value: Node
    gain: Node
    squares: Node
    scale: Node | None  # or else the phase publishes the squares, and its products' readers apply the scale


@dataclass(frozen=True)
class MatMul:
    """Stream the task's rows of the matrices, one after another, against one operand, into `products`.

    With a norm, each warp leaves its part of the sum of squares, and the epilogue applies the scale to the products.
    """

    operand: Node
    dots: tuple[tuple[Node, int], ...]  # each with its row set
    layout: Layout
    direct: bool  # its source is published, or its terms are, and is polled straight into the matrix unit's format
    norm: Norm | None = None
    terms: Node | None = None  # the exchange, where the source is its sum, with a slice for each task

    @property
    def source(self) -> Node:
        return self.norm.value if self.norm else self.operand

    @property
    def evaluated(self) -> list[Node]:
        """What it works out in place, for each column."""
        return [self.source] * (not self.direct) + ([self.norm.gain] if self.norm else [])

    @property
    def areas(self) -> tuple[Key, ...]:
        return "operand", "products", "sums", *([self.norm.squares] if self.norm else [])

    @property
    def dot(self) -> ops.Dot:
        """The first matrix's op. All contract the same axes, and have the same experts."""
        return self.dots[0][0].op_as(ops.Dot)

    @property
    def route(self) -> Node | None:
        return next(iter(self.dots[0][0].inputs[1:]), None)


@dataclass(frozen=True)
class SignalRoute:
    """Tell the block's producer which experts to stream. The route is the step's `number`th, from 1.

    Several tokens' routes are first put into a dispatch table.
    """

    route: Node
    number: int


@dataclass(frozen=True)
class LoadState:
    """Copy the task's own slice of a state into its local. In memory, the tasks' copies lie side by side.

    They do so once for each version, and a position's last bits choose among those.
    """

    node: Node
    offset: int
    stride: int  # whole cache lines, so that no two blocks write one


@dataclass(frozen=True)
class Store:
    """Work out the next step's state on that slice, and write it over the task's copy."""

    node: Node
    offset: int
    stride: int


@dataclass(frozen=True)
class Attention:
    """Append this step's row if the task owns it, attend over the task's share of the cache, and publish.

    A `search` scores that share instead; an Append before it has added the row.
    """

    node: Node
    weight: Node | None  # the share's log-sum-exp, where shares must be merged
    cache: int  # offset in the state
    chunk_bytes: int
    cache_bytes: int
    saved: int | None = None  # for a window: where in the state each task saves the rows that drafts overwrite


@dataclass(frozen=True)
class Append:
    """Append this step's row to a search's cache. The task ends here unless some rows will be left unpicked."""

    node: Node


@dataclass(frozen=True)
class FreshRow:
    """Put the token's row into the copy that a turn at a spread attention has of the step's rows.

    The Attention after it then adds no row. templates/gpu/deal.h describes both.
    """

    node: Node


@dataclass(frozen=True)
class SelectRows:
    """List the task's rows that are among a search's best. It waits for scores only if some rows are not."""

    search: Node
    held: int  # so many scores are polled once; the rest, in each round of the selection


@dataclass(frozen=True)
class Epilogue:
    """Elementwise work on the task's own rows. An `exchange` among its sends goes to every rank."""

    row_set: int
    axes: Axes
    reused: tuple[Node, ...]  # kept by an earlier phase with the same rows
    chain: tuple[Node, ...]
    sends: tuple[Node, ...]
    keeps: tuple[Node, ...]
    early: tuple[Node, ...] = ()  # inputs from tables, which each row's thread loads as the task starts
    scale: Node | None = None  # of the products, from the matmul's norm

    def outside(self) -> list[Node]:
        """The chain's inputs that are not on these rows already."""
        own = {*self.chain, *self.reused}
        inputs = (source for node in self.chain if not isinstance(node.op, ops.Dot) for source in node.inputs)
        return [*(source for source in inputs if source not in own), *filter(None, [self.scale])]


@dataclass(frozen=True)
class Sample:
    """Sample from the logits, which stay with their owners, and join the step's barrier."""

    logits: Node
    select: Channel
    arrivals: Channel
    across: tuple[Channel, ...] = ()  # the same two between ranks, if there are several
    matches: Channel | None = None  # for a lookup of drafts, which follows the model's barrier
    saves: Channel | None = None  # for the barrier after windows' rows are saved, which comes before a step


@dataclass(frozen=True)
class Sync:
    """A barrier within the block, or between the lanes of each warp."""

    in_warp: bool = False


@dataclass(frozen=True)
class Rejoin:
    """Ends a *prelude*, at which the tokens take turns in teams of so many threads, with the block's barrier."""

    team: int


Instruction = (
    Receive
    | ReceiveRows
    | Compute
    | MatMul
    | SignalRoute
    | LoadState
    | Store
    | Attention
    | Append
    | FreshRow
    | SelectRows
    | Epilogue
    | Sample
    | Sync
    | Rejoin
)


def keeps_step(team: int, turn: Iterable[Instruction], target: Target) -> bool:
    """Whether teams pass their barriers together, as those of several warps must."""
    return team > target.warp_lanes and any(isinstance(each, Sync) for each in turn)


def is_long_reduction(node: Node) -> bool:
    """Threads share a long reduction. A short one is written out term by term, like any other expression."""
    if not isinstance(node.op, ops.Reduce):
        return False
    return size_of(node.op.over) > (MOST_EXCHANGED_TERMS if isinstance(node.inputs[0].op, ops.Exchange) else MOST_TERMS)


def may_move(instruction: Instruction) -> bool:
    """Whether another block could take it, since it uses nothing that only its own has kept, and keeps nothing."""
    if isinstance(instruction, Epilogue):
        return not (instruction.keeps or instruction.reused)
    return isinstance(instruction, Receive | ReceiveRows | Compute | MatMul | FreshRow | Sync | Rejoin)


def may_deal(instruction: Attention, tokens: int, target: Target) -> bool:
    """Whether other blocks could take its turns: it reads all its rows, and a step overwrites only saved ones, once."""
    cache = instruction.node.op
    wraps_once = instruction.saved is None or tokens <= min(cache_of(instruction.node).window, MOST_DRAFTS + 1)
    return target.producer_warps > 0 and isinstance(cache, ops.Attend) and not cache.picks and wraps_once


def suits_a_team(instruction: Instruction) -> bool:
    """Whether its results have the same bits however many threads share it, and it leaves nothing for later tokens."""
    return isinstance(instruction, Receive | ReceiveRows | Compute | FreshRow | Epilogue | Sync | SignalRoute)


def is_in_first_warp(instruction: Instruction, axes: Axes | None, lanes: int) -> bool:
    """Whether no other warp touches its buffers. `axes` are those of its result's buffer, if it has one."""
    if not isinstance(instruction, Compute) or axes is None:
        return isinstance(instruction, SignalRoute)
    node = instruction.node
    if isinstance(node.op, ops.TopK):
        return size_of(axes[:-1]) == 1
    shared = is_long_reduction(node) or isinstance(node.op, ops.Combine)
    return isinstance(node.op, ops.Chain) or (not shared and size_of(axes) <= lanes)


def is_keep(instruction: Instruction) -> bool:
    return isinstance(instruction, Epilogue) and any(isinstance(node.op, ops.Keep) for node in instruction.chain)


def polled_for(node: Node) -> Node:
    """What is polled to receive a value: its terms, or else itself."""
    is_sum = (
        isinstance(node.op, ops.Reduce) and isinstance(node.inputs[0].op, ops.Dot) and node.op.over[0].name == SLICE
    )
    return node.inputs[0] if is_sum else node


def awaited(instruction: Instruction) -> tuple[Node, ...]:
    if isinstance(instruction, MatMul) and instruction.direct:
        return (instruction.terms or instruction.source,)
    if isinstance(instruction, ReceiveRows):
        return (instruction.node,)
    if isinstance(instruction, SelectRows):
        return (instruction.search,)
    return tuple(map(polled_for, instruction.nodes)) if isinstance(instruction, Receive) else ()


def polls_with(instruction: Instruction, before: Instruction) -> bool:
    """Whether a wait shares its round trip with the one before it, since both fill buffers from the same memory."""
    waits = instruction, before
    if not all(isinstance(each, Receive) or (isinstance(each, ReceiveRows) and not each.total) for each in waits):
        return False
    return len({isinstance(awaited(each)[0].op, ops.Exchange) for each in waits}) == 1


def published(instruction: Instruction) -> tuple[Node, ...]:
    if isinstance(instruction, Attention):
        return (instruction.node, instruction.weight) if instruction.weight else (instruction.node,)
    return instruction.sends if isinstance(instruction, Epilogue) else ()
