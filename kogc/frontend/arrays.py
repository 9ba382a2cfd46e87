"""What the language does with the arrays and rings of `state`."""

from __future__ import annotations

from kogc.frontend.caches import check_row
from kogc.frontend.values import Array, Mistake
from kogc.ir import ops
from kogc.ir.builder import Builder
from kogc.ir.graph import Node


def overwrite(builder: Builder, array: Array, value: Node) -> None:
    if array.is_ring:
        raise Mistake(f"cannot assign to the ring `{array.name}`; write `{array.name}.append(row)`")
    check_row(array.name, array.state.axes, value, "")
    _write(builder, array, value)


def append(builder: Builder, ring: Array, row: Node) -> None:
    """The rows move up, so that the oldest is always first."""
    if not ring.is_ring:
        raise Mistake(f"cannot append to the array `{ring.name}`; write `{ring.name} = ...`")
    rows = ring.state.axes[0]
    check_row(ring.name, ring.state.axes[1:], row)
    following = builder.map("add", builder.add(ops.Index(), (), (rows,), "int"), builder.constant(1))
    older = builder.map("lt", following, builder.constant(rows.size))
    moved = builder.gather(ring.value, rows, following)
    _write(builder, ring, builder.add(ops.Map("select"), [older, moved, row], ring.state.axes))


def _write(builder: Builder, array: Array, value: Node) -> None:
    value = builder.as_float(value)  # it is what the next step will read
    array.value, array.unread = value, builder.where
    builder.names.setdefault(value, array.name)
    builder.store(array.state, value)
