"""Sizes that the scheduler and the device headers must agree on."""

from __future__ import annotations

from kogc.abi.layout import Layout, round_up
from kogc.abi.structs import MOST_DRAFTS
from kogc.target import Target

# The headers get these as constants, and assert them against their own needs.
RESERVED_BYTES = 2176  # the start of shared memory, for the block's own primitives
SELECT_ROUNDS, SELECT_BINS, ARRIVAL_WORDS = 8, 256, 2
PASS_QUERIES = 16  # the most that a GPU's block serves in one pass over a cache
UNFOLDED_ROWS = 32  # up to so many, each of a GPU's warps leaves its own part of a product
# Where a GPU's thread polls at most so many words of an operand, it polls for so many tokens at once.
SHORT_OPERAND_WORDS, POLLED_TOKENS = 4, 4
SEARCHED_ROWS = 16  # that a GPU's block scores at once
SELECTION_WORDS = SELECT_BINS + 16  # the counts of a selection among a cache's rows


def table_elements(target: Target) -> int:
    """The most of a table that a block loads ahead of a wait: on a GPU, one element for each thread."""
    return target.consumer_warps * target.warp_lanes * (target.producer_warps > 0)


def versions_of(target: Target) -> int:
    """How many positions a state can go back among."""
    return 1 << (min(target.step_tokens, MOST_DRAFTS + 1) - 1).bit_length()


def operand_skew(target: Target) -> int:
    """Bytes between the operands of a step's tokens, which put them in different banks, or cache sets.

    `ldmatrix` serves eight neighbouring lanes at once. CDNA serves lanes of two quarters of a wave together, whose
    columns are already 32 bytes apart.
    """
    return 32 if target.warp_lanes == 32 else 64


def folds(layout: Layout, rows: int) -> bool:
    """Whether a GPU's matmul adds up its warps' parts after each tile."""
    return rows > UNFOLDED_ROWS or layout.kept_apart > 1


def operand_copies(target: Target, layout: Layout, tokens: int) -> int:
    """CDNA's matrix units take all tokens' operands from one set of registers, so its shared memory holds only one."""
    is_held = target.warp_lanes == 64 and layout.format != "f32"
    return 1 if is_held or layout.group > 1 else tokens


def dispatch_table_bytes(tokens: int, slots: int) -> int:
    """The size of the `DispatchTable` of templates/dispatch.h."""
    return round_up(14 * tokens * slots + 2 * (slots + 1), 4)
