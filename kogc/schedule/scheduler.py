"""The scheduler's driver: run the passes, place the graph, draft its phases, and lay out each program."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from kogc.abi.segments import map_streams
from kogc.ir.dump import NO_DUMP, Dump
from kogc.ir.graph import Graph
from kogc.ir.schedule import Schedule
from kogc.passes.layouts import layouts_of
from kogc.passes.order import Settings, run_passes
from kogc.schedule.addresses import Addresses
from kogc.schedule.drafts import draft_phases
from kogc.schedule.placement import place
from kogc.schedule.programs import DoesNotFit, make_program
from kogc.schedule.streams import plan_streams
from kogc.schedule.tokens import most_tokens
from kogc.target import Target


def make_schedule(graph: Graph, formats: Sequence[str], target: Target, dump: Dump = NO_DUMP) -> Schedule:
    """`formats` gives the stored format of each of the graph's weights."""
    passed, panel = run_passes(graph, Settings(formats, target), dump), target.panel_columns
    while True:
        try:
            schedule = _schedule(passed, graph.logits.size, formats, target, panel)
            break
        except DoesNotFit:  # an operand cannot spill, so it is taken in narrower panels
            if (panel := panel // 2) < target.k_tile_columns:
                raise
    dump("schedule", schedule)
    return schedule


def _schedule(graph: Graph, vocab: int, formats: Sequence[str], target: Target, panel_columns: int) -> Schedule:
    layouts = layouts_of(graph, formats, replace(target, panel_columns=panel_columns))
    addresses = Addresses(place(graph, layouts, target), target)
    drafts = draft_phases(addresses, layouts)
    programs = [make_program(drafts, addresses, 1, target.ring_bytes)]
    for tokens in range(most_tokens(drafts, target), 1, -1):
        with contextlib.suppress(DoesNotFit):
            programs.append(make_program(drafts, addresses, tokens, programs[0].ring_bytes))
            break
    streamed = plan_streams(programs)
    return Schedule(
        addresses.graph, target, vocab, tuple(programs), addresses.channels, *addresses.tables(formats),
        addresses.state_bytes, addresses.words[False], addresses.words[True], streamed, map_streams(target, streamed),
    )  # fmt: skip
