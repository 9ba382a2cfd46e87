"""Whether a model fits a machine, from its graph alone, so that it can be refused before any download."""

from __future__ import annotations

from collections.abc import Sequence

from kogc.base import limits
from kogc.base.errors import KogcError, amount
from kogc.formats import FORMATS
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.graph import Graph, row_size
from kogc.passes.ranks import split_over_ranks
from kogc.target import Target

_MARGIN = 1.05


def rank_bytes(graph: Graph, formats: Sequence[str], ranks: int, caches: bool) -> int:
    """A floor on one rank's memory: padding, channels and copies of caches add a few percent."""
    total, tables = 0, set[int]()
    for node in (node for module in graph.modules for node in split_over_ranks(module, formats, ranks).nodes):
        if isinstance(node.op, ops.Dot):
            total += FORMATS[formats[node.op.weight]].stored_bytes(size_of(node.op.axes) * max(node.op.experts, 1))
        elif isinstance(node.op, ops.Weight) and node.op.weight not in tables:
            tables.add(node.op.weight)
            total += FORMATS[formats[node.op.weight]].stored_bytes(node.size)
        elif isinstance(node.op, ops.Cached) and caches:
            total += 2 * node.op.window * row_size(node)
        elif isinstance(node.op, ops.State):
            total += 4 * node.size
    return total


def check_fit(graph: Graph, formats: Sequence[str], target: Target | None, memory: int, holder: str) -> None:
    """`memory` is the holder's: one GPU's; or with no target the host's, where caches take room only as they fill."""
    if target is None:
        if (needed := rank_bytes(graph, formats, 1, False)) > memory:
            raise KogcError(f"the weights take {amount(needed)}, but {holder} has {amount(memory)}")
        return
    if (needed := rank_bytes(graph, formats, target.ranks, True)) <= memory:
        return
    larger = (2**power for power in range(limits.RANKS.bit_length()) if 2**power > target.ranks)
    enough = next((ranks for ranks in larger if _MARGIN * rank_bytes(graph, formats, ranks, True) <= memory), None)
    raise KogcError(
        f"at tp {target.ranks} the model needs {amount(needed)} on each GPU, but {holder} has {amount(memory)}; "
        + (f"it would fit with --tp {enough}" if enough else f"no tp up to {limits.RANKS} is enough")
    )
