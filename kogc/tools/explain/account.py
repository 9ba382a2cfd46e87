"""The account of one token: what is counted from the schedule, and what is predicted from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogc.abi.structs import BLOCK_DRAFTER, MODEL_DRAFTER, WORD_BYTES
from kogc.base.errors import KogcError
from kogc.compiler.model import Model
from kogc.compiler.pipeline import Scheduled, parameters_of, scheduled, weight_bytes
from kogc.cost.pace import IDLE, LOADED, Pace
from kogc.cost.prompts import reading_us
from kogc.cost.simulate import ACTIVITIES, Token, simulate, step_us
from kogc.cost.work import is_needless, polled_words, streamed_bytes, task_rows
from kogc.ir.instructions import Append, MatMul
from kogc.ir.phases import Phase
from kogc.ir.schedule import Schedule
from kogc.target import Target

Measure = Callable[[Target, set[str]], Target]  # given the formats of the matrices
_WATCHED = 4
_USUAL_TOKENS = 1000


@dataclass(frozen=True)
class Line:
    """A phase, in one rank. `balance` is the busiest block's bytes over an even share among those that have any."""

    name: str
    layer: int | None
    blocks: int
    streamed_bytes: int
    balance: float | None
    handoffs: int  # that it adds to the longest path
    polled_bytes: int
    predicted_us: tuple[float, float]


@dataclass(frozen=True)
class Account:
    schedule: Schedule
    lines: list[Line]
    idle: Token
    loaded: Token
    facts: dict[str, Any]

    def as_json(self) -> dict[str, Any]:
        return self.facts | {"phases": [asdict(line) for line in self.lines]}


def account_for(
    model: Model, target: Target, stored: Mapping[str, str], tokens: int | None = None, measure: Measure | None = None
) -> Account:
    """The schedule is the target's, as `compile` makes it. `measure` may give other costs to play it with."""
    if tokens and tokens > model.graph.context:
        raise KogcError(f"{tokens:,} tokens do not fit the context of {model.graph.context:,}")
    return account_of(model, stored, scheduled(model, target, stored), tokens, measure)


def account_of(
    model: Model, stored: Mapping[str, str], work: Scheduled, tokens: int | None = None, measure: Measure | None = None
) -> Account:
    (schedule, chunks), target = work, work.schedule.target
    formats, ranks, tokens = (
        model.weight_formats(stored),
        target.ranks,
        tokens or min(_USUAL_TOKENS, model.graph.context),
    )
    used = {
        instruction.layout.format
        for phase in schedule.decode.phases
        for instruction in phase.instructions
        if isinstance(instruction, MatMul)
    }
    schedule = replace(schedule, target=measure(target, used) if measure else target)
    costs = schedule.target.costs
    watched = sorted({i * (target.blocks - 1) // (_WATCHED - 1) for i in range(_WATCHED)})
    idle, loaded = (simulate(schedule, load, tokens, watched) for load in (IDLE, LOADED))
    lines = [
        _line(schedule, phase, tokens, handoffs, (sum(low.values()), sum(high.values())))
        for phase, handoffs, low, high in zip(
            schedule.decode.phases, schedule.handoffs_by_phase(), idle.phases, loaded.phases, strict=True
        )
    ]
    memory = {
        "weights": sum(each.streams.bytes for each in schedule.modules) + schedule.table_bytes,
        "state": schedule.state_bytes + schedule.spill_bytes * target.blocks,
        "mailboxes": WORD_BYTES * (schedule.channel_words + schedule.peer_buffer_words) * schedule.step_tokens,
    }
    memory |= {"prompts": chunks.work_bytes + chunks.peer_buffer_bytes} if chunks else {}
    reading = [reading_us(schedule, chunks, load, tokens) for load in (IDLE, LOADED)]
    on_gpu, per_token = target.producer_warps > 0, weight_bytes(model.graph, formats)
    logits = schedule.decode.phases[-1].partition.longest[0]
    bandwidth = 1e9 * costs.read_gb_s * (ranks if on_gpu else 1)
    facts = {
        "target": target.name,
        "tp": ranks,
        "blocks": target.blocks,
        "context": model.graph.context,
        "prompt_tokens": tokens,
        "method": "predicted",
        "parameters": parameters_of(model.graph),
        "weight_bytes_per_token": per_token,
        "streamed_bytes_per_rank": sum(line.streamed_bytes for line in lines),
        "handoffs_per_token": schedule.handoffs,
        "polled_bytes_per_token": sum(line.polled_bytes for line in lines),
        "blocking_collectives_per_token": schedule.blocking_collectives,
        "delayed_collectives_per_token": sum(each.delayed for each in schedule.collectives),
        "memory_bytes_per_rank": memory,
        "device_memory_bytes": round(1e9 * costs.memory_gb),
        "fits": (sum(memory.values()) if on_gpu else ranks * memory["weights"]) <= 1e9 * costs.memory_gb,
        "shared_bytes_per_block": {"buffers": schedule.decode.local_bytes, "ring": schedule.decode.ring_bytes * on_gpu},
        "bandwidth_bytes_per_s": bandwidth,
        "bandwidth_method": "measured" if measure else "assumed",
        "ceiling_tokens_per_s": bandwidth / max(per_token, 1),
        "predicted_tokens_per_s": sorted(1e6 / token.time for token in (loaded, idle)),
        "step_tokens": schedule.step_tokens,
        "chunk_tokens": chunks.tokens if chunks else None,
        "predicted_first_token_s": sorted(
            (sum(times.values()) + token.time) / 1e6 for times, token in zip(reading, (idle, loaded), strict=True)
        ),
        "predicted_prompt_s": {part: [times.get(part, 0) / 1e6 for times in reading] for part in reading[0]},
        "predicted_sampling_us": {
            name: [Pace(schedule.target, load).selecting(logits, name == "top_p") for load in (IDLE, LOADED)]
            for name in ("top_k", "top_p")
        },
        "predicted_us": {activity: [idle.total(activity), loaded.total(activity)] for activity in ACTIVITIES},
    }
    return Account(schedule, lines, idle, loaded, _steady(facts))


def _steady(value: Any) -> Any:
    """Without the last digits, in which machines' maths libraries differ, since `regen` writes these down."""
    if isinstance(value, dict):
        return {key: _steady(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_steady(each) for each in value]
    return float(f"{value:.9g}") if isinstance(value, float) else value


def with_wider_steps(account: Account, drafts: int | None, acceptance: float | None, parallel: int) -> Account:
    """Adds what a step with so many drafts is predicted to give, and one of so many requests."""
    schedule, tokens, facts = account.schedule, account.facts["prompt_tokens"], dict(account.facts)
    if (drafts or 0) > schedule.most_drafts or parallel > schedule.step_tokens:
        room = f"{schedule.step_tokens} requests, or {schedule.most_drafts} drafts"
        raise KogcError(f"a step of this model on {schedule.target.name} has room for {room}")

    def times(module: Schedule, rows: int) -> NDArray[np.float64]:
        return np.array(
            [step_us(replace(module, target=schedule.target), load, tokens, rows) for load in (IDLE, LOADED)]
        )

    if drafts is not None:
        verifying, drafting = times(schedule, drafts + 1), np.zeros(2)
        if schedule.drafter and drafts:  # its first step also reads the rows that the model has kept
            kept, is_block = round(acceptance or drafts + 1), schedule.drafter_kind == BLOCK_DRAFTER
            further = times(schedule.drafter, drafts + 1 if is_block else 1) * (1 if is_block else drafts - 1)
            drafting = times(schedule.drafter, 1 if schedule.drafter_kind == MODEL_DRAFTER else kept) + further
        facts |= {"draft_tokens": drafts, "verify_step_us": verifying.tolist(), "drafting_us": drafting.tolist()}
        facts["verify_step_ratio"] = sorted((verifying / [account.idle.time, account.loaded.time]).tolist())
        if acceptance:
            speeds = sorted((1e6 * acceptance / (verifying + drafting)).tolist())
            facts |= {"acceptance": acceptance, "predicted_tokens_per_s_with_drafts": speeds}
    if parallel > 1:
        speeds = sorted((1e6 * parallel / times(schedule, parallel)).tolist())
        facts |= {"parallel": parallel, "predicted_tokens_per_s_together": speeds}
    return replace(account, facts=facts)


def _line(schedule: Schedule, phase: Phase, tokens: int, handoffs: int, times: tuple[float, float]) -> Line:
    by_block, words = dict.fromkeys((task.block for task in phase.partition.tasks), 0), 0
    for instruction in phase.instructions:
        if isinstance(instruction, Append) and is_needless(instruction.node, tokens):
            break
        words += polled_words(schedule, phase, instruction, tokens) * len(phase.partition.tasks)
        if isinstance(instruction, MatMul):
            for task in phase.partition.tasks:
                by_block[task.block] += streamed_bytes(instruction.layout, task_rows(instruction, task))
    total = sum(by_block.values())
    balance = max(by_block.values()) * len(by_block) / total if total else None
    return Line(phase.name, phase.layer, len(by_block), total, balance, handoffs, WORD_BYTES * words, times)
