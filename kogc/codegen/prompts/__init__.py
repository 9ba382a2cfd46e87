"""The function of each step of the prompt program, alike on every target."""

from __future__ import annotations

from typing import NamedTuple

from kogc.codegen.prompts.nodes import NodeWriter
from kogc.codegen.prompts.scans import ScanWriter
from kogc.codegen.prompts.writer import StepSymbols
from kogc.codegen.symbols import Tables
from kogc.ir.code import Function
from kogc.ir.prompts import PromptModule, PromptProgram, Scan, StateCopy, Work


class StepBody(NamedTuple):
    name: str
    function: Function
    addresses: list[int]


def emit_step(program: PromptProgram, module: PromptModule, work: Work, tables: Tables) -> StepBody:
    symbols = StepSymbols(module, work if isinstance(work, Scan) else None, tables)
    states, name = ScanWriter(program, symbols), module.graph.name
    if isinstance(work, Scan):
        title, body = f"scan {', '.join(map(name, work.nexts))}", states.scan(work)
    elif isinstance(work, StateCopy):
        title, body = f"{'load' if work.loads else 'store'} {name(work.state)}", states.copy(work)
    else:
        title, body = name(work), NodeWriter(program, symbols).node(work)
    addresses = symbols.addresses.values
    return StepBody(title, Function("void", tuple(addresses), (*symbols.declarations, *body)), [*addresses.values()])
