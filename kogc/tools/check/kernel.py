"""Finds the first value at which a kernel leaves the reference.

After a launch, the channels still hold all that the last step published. The reference repeats that step, and goes on
from each of the kernel's values in place of its own. So errors do not add up with depth, both pick the same experts,
and a value is off only if the work since the values before it is.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kogc.abi.manifest import Manifest
from kogc.abi.structs import TAG_BITS
from kogc.api.engine import Engine
from kogc.compiler.model import Model
from kogc.compiler.pipeline import generate
from kogc.ir import ops
from kogc.ir.arrays import Array, align
from kogc.ir.axes import Axes
from kogc.ir.graph import Node, Origin
from kogc.ir.places import Channel
from kogc.ir.schedule import Schedule
from kogc.reference.interpreter import Reference
from kogc.runtime.run import KernelBackend
from kogc.schedule.scheduler import make_schedule
from kogc.tools.check.finding import Finding, Gap, explain
from kogc.tools.check.verdict import NOT_FINITE, row_errors

# What rounding may cost between two published values, and what it may if a 16-bit cache lies between them.
_ROUNDING, _CACHE_ROUNDING = 1e-3, 5e-3
_LEAST_UPDATE = 0.01  # as a share of the value that it is added to, whose own rounding hides a smaller one


class Step(NamedTuple):
    """What a kernel left behind after some tokens."""

    ids: Sequence[int]
    logits: Array
    words: Array  # of the channels, as [rank, word]
    tag: int  # of the wide ones that the last step wrote


class _Part(NamedTuple):
    """One rank's share of a value."""

    rank: int
    at: tuple[slice, ...]
    values: Array
    written: Array


def schedule_behind(model: Model, manifest: Manifest) -> Schedule | None:
    """A kernel's schedule, made again; None for a `compile` folder whose source this kogc would not write."""
    target, stored = manifest.target, manifest.formats
    if model.folder and hashlib.sha256(generate(model, target, stored)[0]).hexdigest() != manifest.files.get(
        manifest.source
    ):
        return None
    return make_schedule(model.graph, model.weight_formats(stored), target)


@contextlib.contextmanager
def reading(engine: Engine, in_chunks: bool) -> Iterator[bool]:
    """Any prompt goes through the prompt program, or none does. It gives whether the engine has one."""
    if not isinstance(backend := engine._backend, KernelBackend) or not (chunks := backend.chunks):
        yield False
        return
    usual, chunks.least_tokens = chunks.least_tokens, 1 if in_chunks else engine.context
    try:
        yield True
    finally:
        chunks.least_tokens = usual


def logits_of(engine: Engine, ids: Sequence[int], first: int = 0, together: bool = False) -> Array:
    """From steps of several tokens, or else from decoding steps."""
    if not isinstance(backend := engine._backend, KernelBackend):
        return engine.logits(ids, first)
    backend.logits_together = together
    try:
        with reading(engine, in_chunks=False):
            return engine.logits(ids, first)
    finally:
        del backend.logits_together


def logits_after_chunks(engine: Engine, ids: Sequence[int], first: int) -> Array | None:
    """None if the engine has no prompt program."""
    with reading(engine, in_chunks=True) as has_chunks:
        return engine.logits(ids, first) if has_chunks else None


def record(engine: Engine, ids: Sequence[int], found: Array, expected: Array, tolerance: float) -> list[Step]:
    """Run the kernel again, up to each of a few positions whose logits are off: the first, the worst and the last."""
    errors, steps = row_errors(found, expected), []
    off = np.flatnonzero(errors > tolerance)
    for position in dict.fromkeys(map(int, (off[0], errors.argmax(), off[-1]))):
        logits, backend = logits_of(engine, ids[: position + 1])[-1], engine._backend
        assert isinstance(backend, KernelBackend)
        steps.append(Step(ids[: position + 1], logits, *engine._inspect(backend.channels)))
    return steps


def locate(model: Model, schedule: Schedule, steps: Sequence[Step]) -> Finding | None:
    reference = Reference(model.graph, model.open_weights())
    for step in steps:
        follower, position = _Follower(model, schedule, step), len(step.ids) - 1
        reference.reset()
        reference.observer = follower.observe
        reference.extend(step.ids)
        for node, (error, rank) in follower.errors.items():
            if error > (_CACHE_ROUNDING if node in follower.cached else _ROUNDING):
                ranked = schedule.target.ranks > 1 and node is not model.graph.logits
                gap = Gap(node, position, error, "the reference's" + f", on rank {rank}" * ranked)
                return explain(model, gap, follower.errors)
    return None


class _Follower:
    def __init__(self, model: Model, schedule: Schedule, step: Step) -> None:
        self.position, graph = len(step.ids) - 1, model.graph
        self.parts: dict[Node, list[_Part]] = {}
        for node, channel in schedule.channels.items():
            if not channel.peer_buffer and (origin := schedule.graph.origins.get(node)):
                whole = graph.nodes[origin.node]
                self.parts.setdefault(whole, []).extend(_parts(step, channel, origin, whole.axes))
        self.parts[graph.logits] = [_Part(0, (slice(None),), step.logits, np.ones(len(step.logits), bool))]
        self.errors: dict[Node, tuple[float, int]] = {}  # each published value's, and the rank on which it is worst
        self.cached: set[Node] = set()  # those made from a cache, with nothing published in between
        self._followed: dict[Node, Array] = {}

    def observe(self, node: Node, positions: Array, value: Array) -> Array:
        if isinstance(node.op, ops.Attend) or any(
            source in self.cached and source not in self.errors for source in node.inputs
        ):
            self.cached.add(node)
        if node not in self.parts or positions[-1] != self.position:
            return value
        value = np.array(np.broadcast_to(value, (len(positions), *(axis.size for axis in node.axes))))
        expected, row = value[-1, ...].copy(), value[-1, ...]
        errors, scale = [], self._scale(node, expected)
        for rank, at, values, written in self.parts[node]:
            found = row[at] = np.where(written, values, expected[at])
            gap = _size(np.where(found == expected[at], 0, found.astype(np.float64) - expected[at]))
            errors.append((float(np.nan_to_num(gap and gap / scale, nan=NOT_FINITE, posinf=NOT_FINITE)), -rank))
        error, rank = max(errors)
        self.errors[node], self._followed[node] = (error, -rank), row
        return value

    def _scale(self, node: Node, expected: Array) -> np.float64:
        """An update to a published value, such as the residual, is measured against itself and not against the sum."""
        expected = np.where(np.isinf(expected), 0, expected)
        bases = [self._followed[s] for s in node.inputs if s in self._followed and s.axes == node.axes]
        if node.op != ops.Map("add") or len(bases) != 1:
            return _size(expected)
        return max(_size(expected - bases[0]), _LEAST_UPDATE * _size(expected))


def _size(array: Array) -> np.float64:
    return np.float64(np.sqrt(np.mean(np.square(array, dtype=np.float64))))


def _parts(step: Step, channel: Channel, origin: Origin, axes: Axes) -> Iterator[_Part]:
    shards = {shard.own.name.rpartition("/")[0]: shard for shard in origin.shards}
    own = tuple(shards[axis.name].own if axis.name in shards else axis for axis in axes)
    words = step.words[:, channel.offset :][:, : channel.span]
    bits, fresh = (words[:, ::2], words[:, 1::2] == step.tag) if channel.wide else (words & ~np.uint32(TAG_BITS), True)
    values, written = (
        align(each.reshape(-1, *(axis.size for axis in channel.axes)), channel.axes, own)
        for each in np.broadcast_arrays(bits.view(np.float32), fresh)
    )
    for rank in range(len(values)):
        at, real = [], []
        for axis, share in zip(axes, own, strict=True):
            shard = shards.get(axis.name)
            first = rank // shard.stride % shard.parts * share.size if shard else 0
            at.append(slice(first, first + share.size))
            real.append(slice(max(axis.size - first, 0)))  # the rest is padding
        if (part := values[rank][tuple(real)]).size:
            yield _Part(rank, tuple(at), part, written[rank][tuple(real)])
