"""Runs a warp through Hopper's machine code.

Time is the stall counts that the compiler encoded, and the waits for its scoreboards, with assumed latencies.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile
from machine_code import sass

from counts.machine import IMAGE, Memory, Symbol, Unknown, Work, first_active, table_name
from counts.sass import ALL, Instruction, Registers, execute
from kogc.target import Target

_ARGUMENT = 0x210  # its offset in constant bank 0
# In cycles.
_L2, _L1, _SHARED, _OTHER, _BARRIER, _TAKEN_BRANCH = 260, 35, 24, 20, 20, 5
_LATENCIES = {"LDS": _SHARED, "LDSM": _SHARED + 8, "SHFL": _SHARED, "SYNCS": _SHARED + 4, "LDC": _SHARED + 4}
_NO_SCOREBOARD = 7


class _Control(NamedTuple):
    """The bits by which the compiler schedules an instruction."""

    stall: int
    writes: int  # the scoreboard that its result releases
    waits: tuple[int, ...]


class NvidiaKernel:
    megahertz, load_cycles = 1755, _L2

    def __init__(self, folder: Path, target: Target) -> None:
        code = sass(folder / "kernel.cubin")
        self._texts, self._labels = code.instructions, code.labels
        with (folder / "kernel.cubin").open("rb") as file:
            elf = ELFFile(file)
            data = {section.name: section.data() for section in elf.iter_sections()}
            symbols = list(elf.get_section_by_name(".symtab").iter_symbols())
            addresses = bytearray(data[".nv.constant4"])
            for each in elf.get_section_by_name(".rela.nv.constant4").iter_relocations():
                address = IMAGE + symbols[each["r_info_sym"]]["st_value"] + each["r_addend"]
                addresses[each["r_offset"] : each["r_offset"] + 8] = address.to_bytes(8, "little")
        self.image, self._machine_code = bytearray(data[".nv.global.init"]), data[".text.kog_decode"]
        self.symbols = {table_name(each.name): Symbol(each["st_value"], each["st_size"]) for each in symbols}
        self._banks = {2: data.get(".nv.constant2.kog_decode", b""), 4: bytes(addresses)}
        self._decoded = functools.cache(self._decode)

    def _decode(self, at: int) -> tuple[Instruction, _Control]:
        bits = int.from_bytes(self._machine_code[16 * at : 16 * at + 16], "little") >> 105
        waits = tuple(board for board in range(6) if bits >> 11 + board & 1)
        return Instruction.of(self._texts[at]), _Control(max(bits & 15, 1), bits >> 5 & 7, waits)

    def warp(self, number: int, memory: Memory, work: Work) -> Iterator[None]:
        registers = Registers(32 * number, self._banks | {0: bytes(_ARGUMENT) + memory.arguments}, memory)
        lanes, ready = _Lanes(), [(0, 0)] * 8  # for each scoreboard: its cycle, and the loads in series up to it
        while True:
            instruction, control = self._decoded(lanes.at)
            name, active = instruction.name, lanes.active & registers.predicate(instruction.guard)
            if not lanes.may_issue(instruction):
                continue
            for board in control.waits:
                work.cycles, work.loads = max(work.cycles, ready[board][0]), max(work.loads, ready[board][1])
            latency, is_load, stall = _LATENCIES.get(name, _OTHER), False, control.stall
            lanes.at += 1
            if name in ("BRA", "BRX"):
                stall += self._branch(instruction, active, lanes, registers)
            elif name in ("BSSY", "BREAK"):
                lanes.mark(instruction, active & registers.predicate(instruction.condition))
            elif active and name == "BAR":
                stall += _BARRIER
            elif active and name == "EXIT":
                return
            elif active:
                if is_load := name == "LDG":
                    sector = first_active(registers.address(instruction.operands[1]), active) // 32
                    latency = _L1 if sector in memory.touched and "STRONG" not in instruction.modifiers else _L2
                    registers.sectors.add(sector)
                execute(instruction, registers, active)
            if active and control.writes != _NO_SCOREBOARD:
                cycle, loads = ready[control.writes]
                ready[control.writes] = max(cycle, work.cycles + latency), max(loads, work.loads + is_load)
            work.issue(instruction.text, stall)
            if active and name == "BAR":
                yield
                memory.touched |= registers.sectors  # not before, since the warps miss side by side
                registers.sectors.clear()

    def _branch(self, instruction: Instruction, active: int, lanes: _Lanes, registers: Registers) -> int:
        """Gives the cycles that it adds."""
        if "DIV" in instruction.modifiers or not (taken := active & registers.predicate(instruction.condition)):
            return 0
        if instruction.name == "BRA":
            lanes.jump(self._labels[re.findall(r"\.L\w+", instruction.operands[-1])[0]], taken)
        else:
            register, offset = instruction.operands[0].split()[:2]
            lanes.jump(lanes.at + (first_active(registers.value(register), taken) + int(offset, 0)) // 16, taken)
        return _TAKEN_BRANCH


class _Lanes:
    """Where a warp's lanes are. Those that have branched apart take turns, until they meet again."""

    def __init__(self) -> None:
        self.at, self.active = 0, ALL
        self._others: list[tuple[int, int]] = []
        self._members: dict[str, int] = {}  # of each convergence barrier
        self._idle_turns = 0

    def jump(self, to: int, taken: int) -> None:
        if taken != self.active:
            self._others.append((self.at, self.active & ~taken))
        self.at, self.active = to, taken

    def mark(self, instruction: Instruction, lanes: int) -> None:
        barrier = next(each for each in instruction.operands if each.startswith("B"))
        self._members[barrier] = lanes if instruction.name == "BSSY" else self._members[barrier] & ~lanes

    def may_issue(self, instruction: Instruction) -> bool:
        """Or else these lanes wait for others, whose turn it now is."""
        if self._others and instruction.converges:
            self.active |= sum(lanes for at, lanes in self._others if at == self.at)
            self._others = [each for each in self._others if each[0] != self.at]
            if (self._members[instruction.operands[0]] if instruction.name == "BSYNC" else ALL) & ~self.active:
                if (turns := self._idle_turns + 1) > 2 * len(self._others) + 2:
                    raise Unknown(f"a warp's lanes never meet at `{instruction.text}`")
                self._others.insert(0, (self.at, self.active))
                (self.at, self.active), self._idle_turns = self._others.pop(), turns
                return False
        self._idle_turns = 0
        return True
