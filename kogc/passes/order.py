"""The passes, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kogc.ir.dump import NO_DUMP, Dump
from kogc.ir.graph import Graph, Origin
from kogc.passes.attention import split_attention
from kogc.passes.chains import fuse_chains
from kogc.passes.direct_reads import read_directly
from kogc.passes.norms import regroup_norms
from kogc.passes.ranks import split_over_ranks
from kogc.passes.residuals import relay_carried
from kogc.passes.routes import fold_routes
from kogc.passes.states import relay_states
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
    Pass("split-attention", lambda graph, settings: split_attention(graph, settings.target)),
    Pass("own-states", lambda graph, settings: relay_states(graph, settings.target)),
    Pass("read-exchanges-directly", lambda graph, settings: read_directly(graph, settings.target)),
    Pass("own-residuals", lambda graph, settings: relay_carried(graph, settings.target)),
    Pass("fuse-chains", lambda graph, _: fuse_chains(graph)),
    Pass("regroup-norms", lambda graph, _: regroup_norms(graph)),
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
