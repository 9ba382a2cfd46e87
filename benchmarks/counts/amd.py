"""Runs a wave through CDNA's machine code. Time is an assumed price for each instruction, wait and taken branch."""

from __future__ import annotations

import functools
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile
from machine_code import gcn

from counts.gcn import Instruction, Registers, execute
from counts.machine import IMAGE, WORD, Memory, Symbol, Work, first_active, table_name
from kogc.target import Target

_INSTRUCTION, _WAIT, _TAKEN_BRANCH = 4, 64, 16  # cycles
_FILLED = 1 << 30  # a position in the ring's stream that no step reaches


class AmdKernel:
    megahertz, load_cycles = 2100, _WAIT

    def __init__(self, folder: Path, target: Target) -> None:
        code, self._target = gcn((folder / "kernel.s").read_text()), target
        self._texts, self._labels = code.instructions, code.labels
        with (folder / "kernel.hsaco").open("rb") as file:
            elf = ELFFile(file)
            tables, symbols = elf.get_section_by_name(".rodata"), elf.get_section_by_name(".symtab").iter_symbols()
            self.image = bytearray(tables.data())
            self.symbols = {
                table_name(s.name): Symbol(s["st_value"] - tables["sh_addr"], s["st_size"]) for s in symbols
            }
        self._decoded = functools.cache(self._decode)

    def _decode(self, at: int) -> Instruction:
        def half_of_address(found: re.Match[str]) -> str:
            """`s_getpc` gives 0 here, and the relocations count from their own places, 4 and 12 bytes after it."""
            address = IMAGE + self.symbols[table_name(found[1])].offset + int(found[3])
            return str(address - 4 & WORD if found[2] == "lo" else address - 12 >> 32)

        return Instruction.of(re.sub(r"(\w+)@rel32@(lo|hi)([+-]\d+)", half_of_address, self._texts[at]))

    def warp(self, number: int, memory: Memory, work: Work) -> Iterator[None]:
        # The ring's state starts shared memory: the loaders' positions, the consumers', and their counts of barriers.
        loaders = self._target.producer_warps
        registers, at, barriers = Registers(64 * number, memory), 0, 4 * (loaders + self._target.consumer_warps)
        # What is in flight under each counter, as the loads in series that there will have been once it has arrived.
        flying = {"vmcnt": deque[int](), "lgkmcnt": deque[int]()}
        while True:
            instruction, at = self._decoded(at), at + 1
            name = instruction.name
            work.issue(instruction.text, _INSTRUCTION)
            if name == "s_endpgm":
                return
            if name == "s_waitcnt":
                _wait(instruction, flying, work)
            elif name == "s_barrier":
                yield
                memory.shared[:loaders] = _FILLED
            elif "branch" in name:
                if registers.condition(name.rpartition("_")[2]):
                    at, work.cycles = self._labels[instruction.operands[0]], work.cycles + _TAKEN_BRANCH
            else:
                if name.startswith(("global_", "s_load", "ds_")) and (registers.exec or name[0] == "s"):
                    flying["vmcnt" if name[0] == "g" else "lgkmcnt"].append((work.loads + 1) * ("_load" in name))
                execute(instruction, registers)
                if name == "ds_write_b32" and registers.exec:
                    address = first_active(registers.vector(instruction.operands[0]), registers.exec)
                    if address + instruction.option("offset") == barriers + 4 * number:
                        yield


def _wait(instruction: Instruction, flying: dict[str, deque[int]], work: Work) -> None:
    waited = False
    for counter, left in re.findall(r"(vmcnt|lgkmcnt)\((\d+)\)", instruction.text):
        while len(flying[counter]) > int(left):
            work.loads, waited = max(work.loads, flying[counter].popleft()), True
    work.cycles += _WAIT * waited
