"""A graph or a schedule as text. docs/walkthrough.md shows how to read it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path

from kogc.base.errors import printable
from kogc.ir import instructions, ops, places
from kogc.ir.graph import Graph, Node
from kogc.ir.instructions import Instruction
from kogc.ir.phases import Phase
from kogc.ir.places import Local
from kogc.ir.schedule import Program, Schedule

_LONGEST_TABLE = 4  # of a constant's numbers, so many are shown


def graph_text(graph: Graph) -> str:
    lines, layer = [f"# {len(graph.nodes):,} values; the logits are {graph.logits}"], object()
    for node in graph.nodes:
        if node.layer != layer:
            lines += ["", "outside the layers:" if node.layer is None else f"layer {node.layer}:"]
            layer = node.layer
        arguments = ", ".join([*map(repr, node.inputs), *_attributes(graph, node)])
        value = f"{node} {graph.name(node)}: {node.dtype}{_shown(node.axes)}"
        lines.append(
            f"  {value} = {ops.name_of(node.op)}({arguments})  # {Path(node.where.file).name}:{node.where.line}"
        )
    return _joined(lines)


def schedule_text(schedule: Schedule) -> str:
    graph, target = schedule.graph, schedule.target
    lines = [f"# {target.name}, {target.grid}: {schedule.handoffs:,} hand-offs a token"]
    for program in schedule.programs:
        lines += _program(graph, program)
    lines += ["", "channels:"]
    for node, channel in schedule.channels.items():
        memory, words = "peer" if channel.peer_buffer else "global", "wide words" if channel.wide else "words"
        lines.append(
            f"  {_named(graph, [node])}: {channel.words:,} {words} at word {channel.offset:,} of {memory} memory"
        )
    return _joined(lines) + (f"\n{schedule_text(schedule.drafter)}" if schedule.drafter else "")


def _program(graph: Graph, program: Program) -> Iterator[str]:
    yield from ("", f"program {program.name}: {len(program.phases):,} phases, for {program.tokens} at a time")
    yield f"# a step that does not sample runs the first {program.prompt_phases:,}, and the last"
    yield f"# shared memory: {program.local_bytes:,} bytes of buffers, and a weight ring of {program.ring_bytes:,}"
    for number, phase in enumerate(program.phases):
        yield from ("", f"phase {number}, {phase.title}: {_tasks(phase)}")
        yield from [f"  # tokens take the matmul {phase.sharing}"] * bool(program.tokens > 1 and phase.matmul)
        yield from [f"  # their turns go side by side, with {phase.team} threads each"] * bool(phase.team)
        yield from ["  # the tokens' turns are dealt over the blocks"] * phase.spread
        yield from [f"  # {phase.takers} blocks take each task, and share the tokens"] * (phase.takers > 1)
        yield from (
            f"  {type(instruction).__name__} {_detail(graph, instruction)}".rstrip()
            for instruction in phase.instructions
        )
        yield from ["  # it ends without a barrier"] * phase.runs_on
        for key, local in phase.locals.items():
            yield f"  # {_named(graph, [key]) if isinstance(key, Node) else key}: {_place(local)}"
    yield from ("", "resident from phase to phase:")
    yield from (f"  {_named(graph, [node])}: {_place(local)}" for node, local in program.resident.items())


def _joined(lines: Iterable[str]) -> str:
    return "".join(f"{printable(line)}\n" for line in lines)


def _attributes(graph: Graph, node: Node) -> Iterator[str]:
    """Those that differ from their defaults."""
    match node.op:
        case ops.Const(values):
            yield _shown(
                values[:_LONGEST_TABLE] + ("...",) * (len(values) > _LONGEST_TABLE) if node.axes else values[0]
            )
        case op:
            for field in fields(op):
                value = getattr(op, field.name)
                if field.name == "weight":
                    yield graph.weights[value].tensors[0]
                elif field.name not in ("function", "kind") and value not in (field.default, ()):
                    yield f"{field.name}={_shown(value)}"


def _shown(value: object) -> str:
    if type(value) is tuple:
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _tasks(phase: Phase) -> str:
    tasks = phase.partition.tasks
    text = f"{len(tasks):,} tasks on {len({task.block for task in tasks}):,} blocks"
    if phase.task_axes:
        text += f", each with one index of {_shown(phase.task_axes)}"
    return f"{text}, of up to {phase.most_rows:,} rows" if phase.matmul else text


def _detail(graph: Graph, instruction: Instruction) -> str:
    match instruction:
        case instructions.Receive() | instructions.SelectRows():
            return _named(graph, instructions.awaited(instruction))
        case instructions.ReceiveRows() | instructions.Compute() | instructions.Append() | instructions.FreshRow():
            return _named(graph, [instruction.node])
        case instructions.LoadState() | instructions.Store():
            return f"{_named(graph, [instruction.node])}, at byte {instruction.offset:,} of the state"
        case instructions.Attention():
            return f"{_named(graph, [instruction.node])}, with its cache at byte {instruction.cache:,} of the state"
        case instructions.MatMul():
            products, operand = (
                _named(graph, (dot for dot, _ in instruction.dots)),
                _named(graph, [instruction.operand]),
            )
            arrives = ", as it arrives" * instruction.direct + ", with its norm" * bool(instruction.norm)
            return f"{products} from {operand}{arrives}; {instruction.layout.format} weights"
        case instructions.SignalRoute():
            return _named(graph, [instruction.route])
        case instructions.Epilogue():
            parts = {"computes": instruction.chain, "publishes": instruction.sends, "keeps": instruction.keeps}
            return "; ".join(f"{verb} {_named(graph, nodes)}" for verb, nodes in parts.items() if nodes)
        case instructions.Sample():
            return _named(graph, [instruction.logits])
        case instructions.Sync():
            return "within each warp" * instruction.in_warp
        case instructions.Rejoin():
            return f"after turns side by side, with {instruction.team} threads each"


def _named(graph: Graph, nodes: Iterable[Node]) -> str:
    return ", ".join(f"{node} {graph.name(node)}" for node in nodes)


def _place(local: Local) -> str:
    memory = "the spill area" if local.is_spilled else "shared memory"
    copies = f"{local.copies} times " * (local.copies > 1)
    return f"{copies}{local.bytes:,} bytes at {local.offset % places.SPILLED:,} of {memory}"
