"""A kernel's config.h: the constants that the headers take from the target and the schedule."""

from __future__ import annotations

from collections.abc import Mapping

from kogc.abi.structs import TRACED_STEPS
from kogc.ir import phases
from kogc.ir.schedule import Schedule
from kogc.ir.wide import operand_skew
from kogc.target import Target

_OF_TARGET = (
    "ranks", "blocks", "warp_lanes", "consumer_warps", "producer_warps", "tile_rows", "substreams", "unit_bytes",
    "step_columns", "quantised_columns", "panel_columns", "slot_bytes", "piece_bytes", "flight_bytes",
    "attention_chunk", "attention_queries", "attention_prefetch_bytes", "timeout_seconds",
)  # fmt: skip
_OF_SCHEDULER = (
    "RESERVED_BYTES", "SELECT_ROUNDS", "SELECT_BINS", "VOTE_WORDS", "MERGED_FLOATS", "SEARCHED_ROWS", "SELECTION_WORDS",
)  # fmt: skip


def target_constants(target: Target) -> dict[str, int]:
    found = {name.upper(): getattr(target, name) for name in _OF_TARGET}
    found |= {"THREADS": target.consumer_warps * target.warp_lanes, "OPERAND_SKEW": operand_skew(target)}
    return found | {name: getattr(phases, name) for name in _OF_SCHEDULER}


def kernel_constants(schedule: Schedule) -> dict[str, int]:
    wide = schedule.wide
    return target_constants(schedule.target) | {
        "SHARED_BYTES": schedule.shared_bytes,
        "LOCAL_BYTES": schedule.local_bytes,
        "RING_BYTES": schedule.ring_bytes,
        "PHASES": len(schedule.phases),
        "PROMPT_PHASES": schedule.prompt_phases,
        "STEP_TOKENS": schedule.step_tokens,
        "WIDE_PHASES": len(wide.phases) if wide else 0,
        "WIDE_LOCAL_BYTES": (wide or schedule).local_bytes,
        "WIDE_RING_BYTES": (wide or schedule).ring_bytes,
        "RESIDENT_BYTES": wide.resident_bytes if wide else 0,
        "CHANNEL_WORDS": schedule.channel_words,
        "PEER_BUFFER_WORDS": schedule.peer_buffer_words,
        "ROUTES": schedule.routes,
        "VOCAB": schedule.vocab,
        "RANK_VOCAB": schedule.graph.logits.size,
        "TRACED_STEPS": TRACED_STEPS,
    }


def config_text(constants: Mapping[str, int]) -> str:
    lines = "".join(f"constexpr int {name} = {value};\n" for name, value in constants.items())
    return f"// The target's values, and the schedule's sizes.\n\nnamespace kog {{\n\n{lines}\n}}  // namespace kog\n"
