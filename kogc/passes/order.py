"""The passes, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kogc.ir.dump import NO_DUMP, Dump
from kogc.ir.graph import Graph, Origin
from kogc.passes.chains import fuse_chains
from kogc.passes.handoffs import decide_handoffs
from kogc.passes.norms import regroup_norms
from kogc.passes.ranks import split_over_ranks
from kogc.passes.routes import fold_routes
from kogc.target import Target
from kogc.verify.graph import verify_graph


class Settings(NamedTuple):
    """All that a pass may depend on, besides the graph."""

    formats: Sequence[str]  # the stored format of each of the graph's weights
    target: Target


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph, Settings], Graph]


PASSES = (
    Pass("fold-experts", lambda graph, _: fold_routes(graph)),
    Pass("split-over-ranks", lambda graph, settings: split_over_ranks(graph, settings.formats, settings.target.ranks)),
    Pass("fuse-chains", lambda graph, _: fuse_chains(graph)),
    Pass("regroup-norms", lambda graph, _: regroup_norms(graph)),
    Pass("decide-hand-offs", lambda graph, settings: decide_handoffs(graph, *settings)),
)


def run_passes(graph: Graph, settings: Settings, dump: Dump = NO_DUMP) -> Graph:
    """From the spec's graph to the one that each rank runs."""
    graph = replace(graph, origins={node: Origin(node.id) for node in graph.nodes})
    dump("frontend", graph)
    for name, run in PASSES:
        graph = run(graph, settings)
        dump(name, graph)
        verify_graph(graph, name)
    return graph
