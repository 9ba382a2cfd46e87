"""Experts that a spec names one by one, in a checkpoint that keeps all of a layer's in one tensor."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kogc.checkpoint.headers import Header, joined
from kogc.formats import SCALED

_MEMBER = re.compile(r"(.+)\.([0-9]{1,9})\.(\w+)\.weight")
# The stack that holds a matrix of each name, and which of how many equal runs of an expert's rows it is.
_FUSED = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0, 2)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1, 2)),
    "w2": ("down_proj", 0, 1),
}


def member_of_stack(headers: Mapping[str, Header], name: str) -> tuple[Header, tuple[str, ...]] | None:
    """The part of a stack that stands for a tensor, and the names of the stored tensors that it is taken from."""
    if not (match := _MEMBER.fullmatch(name)):
        return None
    group, expert, matrix = match[1], int(match[2]), match[3]
    for stem, run, runs in filter(None, ((matrix, 0, 1), _FUSED.get(matrix))):
        for key in (f"{group}.{stem}", f"{group}.{stem}.weight"):
            if not (stack := headers.get(key)) or not (part := _part(stack, expert, run, runs)):
                continue
            for facts in SCALED.values():
                if facts.stacked_scales and (scales := headers.get(key + facts.stacked_scales)):
                    whole_blocks = runs == 1 or part.shape[0] % facts.block[0] == 0
                    own = _part(scales, expert, run, runs) if whole_blocks else None
                    return joined(facts, facts.namings[0], part, own or scales), (key, key + facts.stacked_scales)
            return part, (key,)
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
    size = stack.bytes // (stack.shape[0] * runs)
    start, scales = (
        stack.span[0] + (expert * runs + run) * size,
        stack.scales and _part(stack.scales, expert, run, runs),
    )
    return replace(stack, shape=(stack.shape[1] // runs, stack.shape[2]), span=(start, start + size), scales=scales)
