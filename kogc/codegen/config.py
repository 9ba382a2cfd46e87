"""A kernel's config.h: the constants that the headers take from the target and the schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kogc.abi.structs import LINE_BYTES, TRACED_STEPS
from kogc.ir import ops, sizes
from kogc.ir.instructions import Attention, Sample
from kogc.ir.phases import has_spread_window
from kogc.ir.prompts import PromptProgram
from kogc.ir.schedule import Program, Schedule
from kogc.ir.tiles import prompt_warps
from kogc.target import Target

_OF_TARGET = (
    "ranks", "blocks", "warp_lanes", "consumer_warps", "producer_warps", "tile_rows", "substreams", "unit_bytes",
    "k_tile_columns", "quantised_columns", "panel_columns", "slot_bytes", "piece_bytes", "flight_bytes",
    "attention_chunk", "attention_queries", "attention_prefetch_bytes", "timeout_seconds",
)  # fmt: skip
_OF_SCHEDULER = (
    "RESERVED_BYTES", "SELECT_ROUNDS", "SELECT_BINS", "ARRIVAL_WORDS", "PASS_QUERIES", "SEARCHED_ROWS",
    "SELECTION_WORDS", "UNFOLDED_ROWS", "SHORT_OPERAND_WORDS", "POLLED_TOKENS",
)  # fmt: skip


def target_constants(target: Target) -> dict[str, int]:
    found = {name.upper(): getattr(target, name) for name in _OF_TARGET}
    found |= {"THREADS": target.consumer_warps * target.warp_lanes, "OPERAND_SKEW": sizes.operand_skew(target)}
    return found | {name: getattr(sizes, name) for name in _OF_SCHEDULER}


def kernel_constants(schedule: Schedule, prompts: PromptProgram | None = None) -> dict[str, int]:
    modules, programs, drafter = schedule.modules, schedule.all_programs, schedule.drafter or schedule
    instructions = [each for module in modules for phase in module.decode.phases for each in phase.instructions]
    sample, offsets = schedule.decode.phases[-1].instructions[0], drafter.graph.only(ops.Offsets)
    assert isinstance(sample, Sample) and sample.matches and sample.saves
    return target_constants(schedule.target) | {
        "SHARED_BYTES": schedule.shared_bytes,
        "RING_BYTES": max(program.ring_bytes for program in programs),
        "STEP_TOKENS": schedule.step_tokens,
        "CHANNEL_WORDS": schedule.channel_words,
        "PEER_BUFFER_WORDS": schedule.peer_buffer_words,
        "ROUTES": max(len(each.decode.experts) for each in modules),
        "SPILLED_LOGITS": int(any(each.decode.resident[each.graph.logits].is_spilled for each in modules)),
        "SKIPS_POLLS": int(any(isinstance(node.op, ops.Search) for node in schedule.channels)),
        "VOCAB": schedule.vocab,
        "RANK_VOCAB": schedule.graph.logits.size,
        "TRACED_STEPS": TRACED_STEPS,
        "VERSIONS": sizes.versions_of(schedule.target),
        "WINDOWS": sum(isinstance(each, Attention) and each.saved is not None for each in instructions),
        "SPREAD_WINDOWS": int(any(has_spread_window(phase) for each in programs for phase in each.phases)),
        "SAVES_AT": sample.saves.offset,
        "MATCHES_AT": sample.matches.offset,
        "DRAFTER": schedule.drafter_kind,
        "DRAFT_VOCAB": drafter.vocab if offsets else min(drafter.vocab, schedule.vocab),
        "DRAFT_RANK_VOCAB": drafter.graph.logits.size,
        "DRAFT_OFFSETS_AT": drafter.tables[offsets.inputs[0].op_as(ops.Weight).weight][0] // LINE_BYTES
        if offsets
        else -1,
        "CARRY_AT": schedule.carry // LINE_BYTES,
        **dict(zip(("CARRY_ROWS", "CARRY_WORDS"), schedule.carry_shape, strict=True)),
        "PROMPT_WARPS": prompt_warps(schedule.target),
        "PROMPT_SHARED_BYTES": prompts.shared_bytes if prompts else 0,
        "PROMPT_STEPS": sum(len(module.steps) for module in prompts.modules) if prompts else 0,
        "PROMPT_MODEL_STEPS": len(prompts.modules[0].steps) if prompts else 0,
    }


def _first_phase(schedule: Schedule, program: Program) -> int:
    """Phases are counted over all programs."""
    return sum(len(each.phases) for each in schedule.all_programs[: schedule.all_programs.index(program)])


def type_name(program: Program) -> str:
    return program.name.title().replace("_", "")


def program_types(schedule: Schedule) -> list[str]:
    lines = list[str]()
    for program in schedule.all_programs:
        lines += [
            "",
            f"struct {type_name(program)} {{",
            f"  static constexpr int TOKENS = {program.tokens}, DRAFTS = {int(program.drafts)};",
            f"  static constexpr int FIRST_PHASE = {_first_phase(schedule, program)}, PHASES = {len(program.phases)};",
            f"  static constexpr int LOCAL_BYTES = {program.local_bytes}, RING_BYTES = {program.ring_bytes};",
            "};",
        ]
    absent = {"MultiToken", "DraftDecode", "DraftMultiToken"} - set(map(type_name, schedule.all_programs))
    return lines + [f"using {name} = Decode;" for name in sorted(absent)]


def config_text(constants: Mapping[str, int], types: Sequence[str] = ()) -> str:
    lines = "\n".join([*(f"constexpr int {name} = {value};" for name, value in constants.items()), *types])
    return f"// The target's values, and the schedule's sizes.\n\nnamespace kog {{\n\n{lines}\n\n}}  // namespace kog\n"
