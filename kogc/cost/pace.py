"""What each kind of instruction costs a block, in microseconds, from the target's constants.

The scheduler compares its choices by these, halfway between idle and loaded, and `kogc explain` adds them up.
"""

from __future__ import annotations

from kogc.abi.layout import Layout, round_up
from kogc.formats import FORMATS
from kogc.ir.phases import MERGED_FLOATS
from kogc.target import Target

IDLE, MIDDLE, LOADED = 0.0, 0.5, 1.0
WORD_BYTES = 8
_BYTES_IN_FLIGHT = 64  # of the cache, in each thread of a GPU


class Pace:
    def __init__(self, target: Target, load: float = MIDDLE) -> None:
        self.target, self.costs, costs = target, target.costs, target.costs
        self.trip, self.handoff, self.link = (
            idle + load * (loaded - idle) for idle, loaded in (costs.load_us, costs.handoff_us, costs.link_us)
        )
        self.threads, self.on_gpu = target.consumer_warps * target.warp_lanes, target.producer_warps > 0
        # Bytes a microsecond: a rank's, and the most that one block can draw. A CPU's ranks share one memory.
        self.bandwidth = 1e3 * costs.read_gb_s / (1 if self.on_gpu else target.ranks)
        self.block_bandwidth = target.flight_bytes / costs.memory_us if self.on_gpu else self.bandwidth / target.blocks

    def poll(self, words: int, pollers: int) -> float:
        """Beyond the first round trip, while so many blocks each poll so many words."""
        rate = 1e3 * min(self.costs.block_poll_gb_s, self.costs.poll_gb_s / pollers)
        return max(-(-words // self.costs.words_per_trip) - 1, 0) * self.trip + WORD_BYTES * words / rate

    def small(self, elements: int, ops: int) -> float:
        """A loop over the block's threads."""
        issued = round_up(elements, self.threads) * ops * self.costs.op_instructions
        return self.costs.step_us + issued / self.costs.instructions_per_us

    def multiply(self, layout: Layout, rows: int) -> float:
        """With the weights at hand. A short tile costs as much as a full one, and warps with no k-tile left wait."""
        costs, tiles = self.costs, -(-rows // layout.tile_rows)
        per_byte = costs.of_formats[FORMATS[layout.format].cost_key]
        turns = -(-layout.slots // layout.group)
        columns = sum(
            round_up(width * layout.group, layout.k_tile * self.target.consumer_warps) for _, width in layout.panels()
        )
        issued = layout.tile_rows * layout.code_bytes(columns) * per_byte / costs.instructions_per_us
        between = len(layout.panels()) * (2 * costs.step_us + costs.sync_us) * self.on_gpu
        return float(turns * tiles * (issued + between))

    def attend(self, queries: int, key: int, value: int, row_bytes: int, rows: int) -> float:
        """One task's share of a cache. A GPU's loads are not overlapped with its arithmetic, and a CPU's are."""
        costs, target = self.costs, self.target
        issued = rows * queries * (key + value) * costs.attention_instructions / costs.instructions_per_us
        if not self.on_gpu:
            return max(issued, rows * row_bytes / self.block_bandwidth) + self.small(queries * value, 2)
        passes = -(-queries // max(target.attention_queries // -(-max(value, 1) // (8 * target.warp_lanes)), 1))
        trips = -(-rows * row_bytes // (self.threads * _BYTES_IN_FLIGHT))
        cold = max(trips - target.attention_prefetch_bytes // (self.threads * _BYTES_IN_FLIGHT), 0)
        merges = max(passes, -(-queries // max(MERGED_FLOATS // (value + 8), 1)))
        merging = merges * (2 * costs.sync_us + costs.step_us) + self.small(queries * value, 2 * target.consumer_warps)
        return issued + passes * trips * self.trip + cold * max(costs.memory_us - self.trip, 0) + merging
