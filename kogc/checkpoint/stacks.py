"""Experts that a spec names one by one, in a checkpoint that keeps all of a layer's in one tensor."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kogc.checkpoint.headers import Header
from kogc.formats import FORMATS

_MEMBER = re.compile(r"(.+)\.([0-9]{1,9})\.(\w+)\.weight")
# The stack that holds a matrix of each name, and which of how many equal runs of an expert's rows it is.
_FUSED = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0, 2)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1, 2)),
    "w2": ("down_proj", 0, 1),
}


def member_of_stack(headers: Mapping[str, Header], name: str) -> tuple[Header, str] | None:
    """The part of a stack that stands for a tensor, and the stack's name."""
    if not (match := _MEMBER.fullmatch(name)):
        return None
    group, expert, matrix = match[1], int(match[2]), match[3]
    for stem, run, runs in filter(None, ((matrix, 0, 1), _FUSED.get(matrix))):
        for key in (f"{group}.{stem}", f"{group}.{stem}.weight"):
            if (stack := headers.get(key)) and (part := _part(stack, expert, run, runs)):
                return part, key
    return None


def first_members(headers: Mapping[str, Header]) -> Iterator[tuple[str, Header]]:
    """Each matrix of each stack's first expert, under every name that a spec may have for it."""
    for key in (key for key, header in headers.items() if len(header.shape) == 3):
        group, _, stem = key.removesuffix(".weight").rpartition(".")
        for matrix in (stem, *(matrix for matrix, (fused, _, _) in _FUSED.items() if fused == stem)):
            if found := member_of_stack(headers, name := f"{group}.0.{matrix}.weight"):
                yield name, found[0]


def _part(stack: Header, expert: int, run: int, runs: int) -> Header | None:
    if len(stack.shape) != 3 or expert >= stack.shape[0] or stack.shape[1] % runs:
        return None
    size, number, rows = stack.bytes // (stack.shape[0] * runs), expert * runs + run, stack.shape[1] // runs
    if runs > 1 and stack.format in FORMATS and rows % FORMATS[stack.format].block[0]:
        stack = replace(stack, problem="a stack in which gate and up may share a block of scales")
    start = stack.span[0] + number * size
    return replace(stack, shape=(rows, stack.shape[2]), span=(start, start + size), first_row=number * rows)
