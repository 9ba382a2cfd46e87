"""The compiler from end to end: graph -> schedule -> verifier -> source -> binary -> manifest."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kogc.abi import manifest
from kogc.abi.manifest import Chunks, Learned, Manifest, Reading, Region, Sizes, Table
from kogc.abi.structs import IN_PEER_BUFFER, WORD_BYTES
from kogc.base.cache import digest
from kogc.codegen.kernel import emit_kernel
from kogc.compiler.model import Model
from kogc.compiler.prompts import is_fast
from kogc.cost.prompts import least_tokens
from kogc.cost.simulate import draft_costs
from kogc.formats import FORMATS
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.dump import NO_DUMP, Dump
from kogc.ir.graph import Graph, Node, cache_of, row_size
from kogc.ir.instructions import Attention, LoadState, Sample
from kogc.ir.prompts import PromptProgram
from kogc.ir.schedule import Schedule
from kogc.ir.sizes import ARRIVAL_WORDS, SELECT_BINS
from kogc.ir.tiles import prompt_warps
from kogc.schedule.prompts import plan_prompts
from kogc.schedule.prompts.scans import NoPromptProgram
from kogc.schedule.scheduler import make_schedule
from kogc.target import Target, hardware_of
from kogc.toolchain import compile_into, toolchain_for
from kogc.verify.prompts import check_prompts
from kogc.verify.schedule import verify

log = logging.getLogger("kogc")


def build(model: Model, target: Target, stored: Mapping[str, str], folder: Path, binary: bool) -> None:
    (source, described), toolchain = generate(model, target, stored), toolchain_for(target)
    (folder / described.source).write_bytes(source)
    if binary:
        compile_into(folder, source, target)
        files = {path.name: digest(path) for path in sorted(folder.iterdir())}
        described = replace(described, needs=toolchain.needs(target), files=files)
    (folder / manifest.FILE).write_bytes(described.text().encode())


class Scheduled(NamedTuple):
    schedule: Schedule
    prompts: PromptProgram | None


def scheduled(model: Model, target: Target, stored: Mapping[str, str], dump: Dump = NO_DUMP) -> Scheduled:
    schedule = make_schedule(model.graph, model.weight_formats(stored), target, dump)
    return Scheduled(schedule, prompt_program(model, schedule))


def generate(model: Model, target: Target, stored: Mapping[str, str], dump: Dump = NO_DUMP) -> tuple[bytes, Manifest]:
    """A kernel's source, and its manifest as it stands before there is a binary."""
    return emit(model, stored, scheduled(model, target, stored, dump), dump)


def emit(model: Model, stored: Mapping[str, str], work: Scheduled, dump: Dump = NO_DUMP) -> tuple[bytes, Manifest]:
    (schedule, prompts), formats, target = work, model.weight_formats(stored), work.schedule.target
    verify(schedule)
    graph, toolchain, plan = model.graph, toolchain_for(target), schedule.streamed
    text = emit_kernel(schedule, prompts)
    dump(toolchain.SOURCE, text)
    source, costs = text.encode("ascii"), draft_costs(schedule)
    return source, Manifest(
        spec=model.stored_sources,
        shipped=model.shipped_sources,
        config=dict(model.config.values),
        checkpoint=None,
        revision=None,
        formats=model.unusual_formats(stored),
        hardware=hardware_of(target),
        tp=target.ranks,
        context=graph.context,
        source=toolchain.SOURCE,
        binary=toolchain.BINARY,
        files={toolchain.SOURCE: hashlib.sha256(source).hexdigest()},
        draft=model.draft if model.drafter else "lookup",
        drafter=model.drafter_recipe,
        prompts=model.prompts,
        quantize=model.quantize,
        target=target,
        vocab=schedule.vocab,
        rank_vocab=schedule.graph.logits.size,
        needs={},
        parameters=parameters_of(graph),
        weight_bytes_per_token=weight_bytes(graph, formats),
        cache_bytes=tuple(_reading(node) for node in graph.nodes if isinstance(node.op, ops.State | ops.Cached)),
        handoffs_per_token=schedule.handoffs,
        blocking_collectives_per_token=schedule.blocking_collectives,
        delayed_collectives_per_token=sum(each.delayed for each in schedule.collectives),
        sizes=Sizes(
            schedule.streams.bytes,
            schedule.table_bytes,
            schedule.state_bytes,
            WORD_BYTES * schedule.channel_words * schedule.step_tokens,
            WORD_BYTES * schedule.peer_buffer_words * schedule.step_tokens,
            schedule.spill_bytes * target.blocks,
            schedule.shared_bytes,
        ),
        weights=graph.weights,
        ignored=graph.ignored,
        tables=tuple(
            dict.fromkeys(Table(w, how, at) for each in schedule.modules for w, (at, how) in each.tables.items())
        ),
        partitions=plan.partitions,
        products=plan.products,
        programs=plan.programs,
        phases=tuple(phase.title for program in schedule.all_programs for phase in program.phases),
        channels=tuple(sorted(name for each in schedule.modules for name in _channel_names(each))),
        regions=tuple(region for each in schedule.modules for region in _regions(each)),
        most_drafts=schedule.most_drafts,
        step_costs=costs.steps,
        learned=_learned(schedule, costs.draft),
        chunks=_chunks(schedule, prompts) if prompts else None,
    )


def prompt_program(model: Model, schedule: Schedule) -> PromptProgram | None:
    """Verified, if one is wanted and the model can have one."""
    if not is_fast(model.prompts, schedule.target):
        return None
    try:
        check_prompts(program := plan_prompts(schedule))
    except NoPromptProgram as cause:
        log.info(f"prompts are read in steps of {schedule.step_tokens} tokens, and not in chunks, since {cause}")
        return None
    return program


def _chunks(schedule: Schedule, program: PromptProgram) -> Chunks:
    threads, sizes = (
        prompt_warps(schedule.target) * schedule.target.warp_lanes,
        (program.work_bytes, program.peer_buffer_bytes),
    )
    tables = tuple((module, product, items) for module, product, items in program.row_tables)
    return Chunks(
        program.tokens, least_tokens(schedule, program), threads, program.shared_bytes, *sizes, tables, program.rows
    )


def _learned(schedule: Schedule, cost: float) -> Learned | None:
    if not (own := schedule.drafter):
        return None
    return Learned(schedule.drafter_kind, own.vocab, own.graph.logits.size, cost, own.streams.bytes, own.streamed)


def _regions(schedule: Schedule) -> Iterator[Region]:
    for phase in schedule.decode.phases:
        for instruction in phase.instructions:
            if isinstance(instruction, LoadState):
                yield Region(instruction.offset, len(phase.partition.tasks) * instruction.stride)
            elif isinstance(instruction, Attention):
                cache = cache_of(instruction.node)
                tokens = schedule.target.attention_chunk * cache.splits * cache.every
                growth = tokens, size_of(phase.task_axes) * instruction.chunk_bytes
                yield Region(instruction.cache, instruction.cache_bytes, (cache.window + 1) * cache.every - 1, *growth)


def _reading(node: Node) -> Reading:
    if isinstance(node.op, ops.State):
        return Reading(1, 4 * node.size, 1)
    cache = cache_of(node)
    rows = cache.picks if isinstance(cache, ops.Attend) and cache.picks else cache.window
    return Reading(rows, 2 * row_size(node), cache.every)


def parameters_of(graph: Graph) -> int:
    return sum(
        {
            (frozenset(weight.tensors), weight.cut): weight.size for weight in graph.weights if not weight.of_drafter
        }.values()
    )


def weight_bytes(graph: Graph, formats: list[str]) -> int:
    """What a token reads, as stored: every matrix and vector, the picked experts, and one row of each table."""
    elements: dict[int, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Dot):
            size, experts = graph.weights[node.op.weight].size, node.op.experts
            elements[node.op.weight] = size // experts * node.inputs[1].size if experts else size
        elif isinstance(node.op, ops.Weight):
            elements[node.op.weight] = (
                max(user.size if isinstance(user.op, ops.Gather) else node.size for user in graph.digraph[node])
                if node is not graph.logits
                else node.size
            )
    return sum(FORMATS[formats[weight]].stored_bytes(count) for weight, count in elements.items())


def _channel_names(schedule: Schedule) -> list[tuple[int, str, int, int]]:
    sample, ranks = schedule.decode.phases[-1].instructions[0], schedule.target.ranks
    assert isinstance(sample, Sample)
    channels = [
        (channel, schedule.graph.name(node), channel.words // ranks) for node, channel in schedule.channels.items()
    ]
    for select, arrivals in filter(None, [(sample.select, sample.arrivals), sample.across]):
        channels += [(select, "top-k and top-p counts", SELECT_BINS), (arrivals, "grid barrier", ARRIVAL_WORDS)]
    channels += [
        (each, name, 0) for each, name in ((sample.matches, "lookup"), (sample.saves, "saved windows")) if each
    ]
    return [
        (channel.offset + IN_PEER_BUFFER * channel.peer_buffer, name, each * channel.peer_buffer, 1 + channel.wide)
        for channel, name, each in channels
    ]
