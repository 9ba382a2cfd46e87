"""The verifier rejects faults in a program's token axis, and segments that its consumers would not follow."""

from dataclasses import replace

import numpy as np
import pytest

from kogc.abi.structs import EARLY_END, OPTIONAL, PAUSE, WEIGHTS
from kogc.base.errors import ScheduleFault
from kogc.ir.instructions import Attention, Epilogue, FreshRow, Rejoin, Sync
from kogc.ir.places import FRESH_ROWS
from kogc.verify.schedule import verify
from tests.support.engines import schedule_of, with_program
from tests.support.paths import CASES


@pytest.fixture(scope="module", params=["h200", "mi300x"])
def good(request):
    verify(schedule := schedule_of(CASES / "gpt_oss", request.param, 4))
    return schedule


def with_phases(schedule, name, change):
    phases = [change(each) if each.name == name else each for each in schedule.programs[1].phases]
    return with_program(schedule, 1, phases=tuple(phases))


def without(kind):
    return lambda phase: replace(
        phase,
        instructions=tuple(instruction for instruction in phase.instructions if not isinstance(instruction, kind)),
    )


def with_local(name, change):
    return lambda phase: replace(phase, locals={**phase.locals, name: change(phase.locals)})


def with_teams_of(size):
    return lambda phase: replace(
        phase, instructions=tuple(Rejoin(size) if isinstance(each, Rejoin) else each for each in phase.instructions)
    )


def with_two_copies_of_what_it_receives(phase):
    received = {node: phase.locals[node]._replace(copies=2) for node in phase.instructions[0].nodes}
    return replace(phase, locals={**phase.locals, **received})


def with_a_short_copy(phase):
    return with_local(FRESH_ROWS, lambda own: own[FRESH_ROWS]._replace(bytes=32))(phase) if phase.spread else phase


def another_cache(phase):
    instructions = (
        replace(s, chunk_bytes=s.chunk_bytes // 2) if isinstance(s, Attention) else s for s in phase.instructions
    )
    return replace(phase, instructions=tuple(instructions))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("wo", without(Epilogue), "has no producer"),
        ("route", without(Sync), "no barrier"),
        ("attention", another_cache, "write it otherwise"),
        (
            "route",
            lambda phase: replace(phase, instructions=phase.instructions[-1:] + phase.instructions[:-1]),
            "before every token",
        ),
        (
            "router",
            with_local("sums", lambda own: own["sums"]._replace(offset=own["operand"].end - 32, bytes=64)),
            "another",
        ),
        ("router", with_local("products", lambda own: own["products"]._replace(copies=2)), "another token's"),
        ("wo", lambda phase: replace(phase, team=4), "more than a team of 4"),
        ("attention", lambda phase: replace(phase, team=64), "more than a team of 64"),
        ("attention", without(FreshRow), "another block may work out"),
        ("attention", with_a_short_copy, "its own copy"),
        ("attention", with_teams_of(128), "its own copy"),
        ("wo", with_teams_of(4), "more than a team of 4"),
        ("wo", with_two_copies_of_what_it_receives, "another token's"),
        ("wo", without(Rejoin), "no barrier|over another token"),  # buffers on its two sides may overlap
        ("wo", lambda phase: replace(phase, takers=9), "blocks that cannot take them"),
    ],
)
def test_a_fault_in_a_phase(good, name, change, message):
    with pytest.raises(ScheduleFault, match=message):
        verify(with_phases(good, name, change))


def moved(places, **changes):
    return {key: local._replace(**changes) for key, local in places.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda program: {"resident": moved(program.resident, copies=1)}, "over another token's"),
        (lambda program: {"experts": moved(program.experts, bytes=32)}, "in too little room"),
        (lambda p: {"experts": moved(p.experts, offset=p.phases[1].locals["operand"].offset)}, "still in use"),
        (lambda program: {"local_bytes": program.local_bytes - 128}, "outside shared memory"),
        (lambda program: {"spill_bytes": 0}, "spill area"),
    ],
)
def test_a_fault_in_a_program_s_memory(good, change, message):
    with pytest.raises(ScheduleFault, match=message):
        verify(with_program(good, 1, **change(good.programs[1])))


@pytest.mark.parametrize(
    ("kind", "routed", "field", "by", "message"),
    [
        (WEIGHTS, False, "span", 1024, "streams other weights"),
        (WEIGHTS, True, "pieces", 1, "streams other weights"),
        (WEIGHTS, False, "offset", 1 << 30, "reads past"),
        (WEIGHTS, False, "phase", 9, "not in the order"),
        (WEIGHTS, True, "routes", 1, "another route"),
        (WEIGHTS, True, "routes", -1, "another route"),
        (OPTIONAL, True, "picks", 4096, "another route"),
        (OPTIONAL, True, "kind", -1, "another route"),
        (PAUSE, False, "span", 16, "pauses otherwise"),
        (PAUSE, False, "phase", -1, "pauses otherwise|not in the order"),
        (EARLY_END, False, "kind", -1, "pauses otherwise"),
    ],
)
def test_a_fault_in_a_segment(good, kind, routed, field, by, message):
    segments = good.streams.segments.copy()
    at = np.flatnonzero((segments["kind"] == kind) & ((segments["experts"] > 0) == routed))[0]
    segments[field][at] = int(segments[field][at]) + by
    with pytest.raises(ScheduleFault, match=message):
        verify(replace(good, streams=replace(good.streams, segments=segments)))
