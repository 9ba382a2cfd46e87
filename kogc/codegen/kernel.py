"""Lays out the whole file: the target's headers, the tables, each kind of phase once, and the token loop."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jinja2

from kogc.abi.segments import Stream
from kogc.abi.structs import TRACED_STEPS
from kogc.base.files import DATA
from kogc.codegen.phase import Body, emit_phase
from kogc.codegen.symbols import Tables, comment
from kogc.codegen.wide import emit_wide_phase, emit_wide_vote
from kogc.ir import phases as ir
from kogc.ir.phases import Phase
from kogc.ir.schedule import Schedule
from kogc.ir.wide import operand_skew
from kogc.target import Target


class _Headers(NamedTuple):
    base: str
    runtime: list[str]
    entry: str


class _Program(NamedTuple):
    """Each kind of phase once, and each phase's row: its kind and addresses, with its title."""

    bodies: list[Body]
    rows: list[tuple[list[int], str]]
    width: int


def _headers(vendor: str, traced: bool, wide: bool) -> _Headers:
    own, common = f"targets/{vendor}", ["templates/launch.h", "templates/scalar.h"] + ["templates/trace.h"] * traced
    if vendor == "cpu":
        block, folder = [f"{own}/{name}.h" for name in ("simd", "block", "quantised")], own
    else:
        folder = "templates/gpu"
        block = [
            f"{folder}/scopes.h",
            f"{folder}/watchdog.h",
            f"{folder}/stream.h",
            f"{own}/ring.h",
            f"{folder}/block.h",
        ]
        block += [f"{folder}/quantised.h", f"{own}/tile.h"]
    rest = [
        "templates/handoff.h",
        *(f"{folder}/{name}.h" for name in ("receive", "matvec", "lanes", "attention", "search")),
        "templates/state.h",
        "templates/sample.h",
    ]
    if wide:
        rest += ["templates/wide.h", f"{own}/wide_tile.h", f"{folder}/wide_matvec.h"]
    return _Headers(f"{own}/base.h", common + block + rest, f"{folder}/entry.h")


def emit_kernel(schedule: Schedule, streams: Sequence[Stream]) -> str:
    target, tables = schedule.target, Tables(schedule.target.blocks)
    wide = schedule.wide
    program = _program((emit_phase(schedule, phase, tables), phase) for phase in schedule.phases)
    wide_program = wide and _program((emit_wide_phase(schedule, each, tables), each.first) for each in wide.phases)
    constants = target_constants(target) | {
        "RING_BYTES": schedule.ring_bytes,
        "LOCAL_BYTES": schedule.local_bytes,
        "STEP_TOKENS": schedule.step_tokens,
        "WIDE_RING_BYTES": (wide or schedule).ring_bytes,
        "WIDE_LOCAL_BYTES": (wide or schedule).local_bytes,
        "SHARED_BYTES": schedule.shared_bytes,
        "KEPT_BYTES": wide.kept_bytes if wide else 0,
        "OPERAND_SKEW": operand_skew(target),
        "MAIL_WORDS": schedule.mailbox_words,
        "INBOX_WORDS": schedule.inbox_words,
        "ROUTES": schedule.routes,
        "VOCAB": schedule.vocab,
        "RANK_VOCAB": schedule.graph.logits.size,
        **{
            name: getattr(ir, name)
            for name in (
                "RESERVED_BYTES",
                "SELECT_ROUNDS",
                "SELECT_BINS",
                "VOTE_WORDS",
                "MERGED_FLOATS",
                "SEARCHED_ROWS",
                "SELECTION_WORDS",
            )
        },
    }
    if target.traced:
        constants |= {"PHASES": len(schedule.phases), "TRACED_STEPS": TRACED_STEPS}
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"braced": _braced, "listed": _listed}
    return environment.from_string(_read("templates/kernel.j2")).render(
        schedule=schedule,
        target=target,
        constants=constants,
        headers=_headers(target.vendor, target.traced, wide is not None),
        header=lambda name: header_text(name, target.traced),
        streams=streams,
        tables=tables,
        program=program,
        wide_program=wide_program,
        wide_vote=wide and emit_wide_vote(wide.vote),
    )


def _program(phases: Iterable[tuple[Body, Phase]]) -> _Program:
    kinds, rows = dict[str, tuple[int, Body]](), []
    for body, phase in phases:
        kind, _ = kinds.setdefault(body.code, (len(kinds), body))
        rows.append(([kind, *body.addresses], comment(phase.title)))
    return _Program([body for _, body in kinds.values()], rows, max(len(row) for row, _ in rows))


def _read(name: str) -> str:
    return (DATA / name).read_text(encoding="utf-8")


def header_text(name: str, traced: bool = False) -> str:
    """With each `#ifdef KOG_TRACED` settled, so that an ordinary kernel's source has nothing of tracing."""
    text = re.sub(r"(?ms)^#ifdef KOG_TRACED\n(.*?)^#endif\n", r"\1" * traced, _read(name))
    return f"// ---- {name}\n{text.rstrip()}"


def target_constants(target: Target) -> dict[str, int]:
    names = (
        "ranks", "blocks", "warp_lanes", "consumer_warps", "producer_warps", "tile_rows", "strands", "unit_bytes",
        "step_columns", "quantised_columns", "panel_columns", "slot_bytes", "piece_bytes", "flight_bytes",
        "attention_chunk", "attention_queries", "attention_prefetch_bytes", "timeout_seconds",
    )  # fmt: skip
    constants = {name.upper(): getattr(target, name) for name in names}
    return constants | {"THREADS": target.consumer_warps * target.warp_lanes}


def _braced(value: object) -> str:
    return "{" + ", ".join(map(_braced, value)) + "}" if isinstance(value, tuple | list) else str(value)


def _listed(values: Iterable[object]) -> str:
    """Lines of values that break only between them."""
    text = " ".join(f"{value},".replace(" ", "~") for value in values)
    return textwrap.fill(
        text, 120, initial_indent="  ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    ).replace("~", " ")
