"""What each kind of instruction costs a block, in microseconds, from the target's constants.

The scheduler compares its choices by these, halfway between idle and loaded, and `kogc explain` adds them up.
A GPU's block is a chain of latencies, so it is charged for its busiest warp's instructions, one after another.
`make counts` prints the machine code's own count beside this model's.
"""

from __future__ import annotations

from kogc.abi.layout import Layout, round_up
from kogc.abi.structs import WORD_BYTES
from kogc.formats import FORMATS
from kogc.ir.sizes import PASS_QUERIES, SELECT_BINS, SELECT_ROUNDS, folds
from kogc.target import Target

IDLE, MIDDLE, LOADED = 0.0, 0.5, 1.0
# A GPU warp's instructions, counted in both vendors' machine code, which differ little here.
_POLL, _WORD = 15, 3  # to start some polls, and for each of a thread's words
_TILE, _FOLD = 80, 30  # to wait for a tile, leave its sums and free it; and to add those up
_CACHE, _QUERY_PAIR = 150, 45  # to find a cache's share and publish from it; and to make a pair of a query's terms
_ROUND, _SOFTMAX, _MIXED_TILE = 60, 50, 14  # a round of attention; its weights for a set of queries; and each tile's
_TURN, _NORM = 30, 45  # for a token to find its addresses among several; and to add up a panel's squares
_FURTHER = 25  # for a further token's products with 16 quantised rows of a k-tile, and its operand's loads
_DISPATCH, _PICKS, _SLOT = 50, 70, 28  # to make a dispatch table; for a round of its picks; and each slot, in that
_DEAL, _FRESH = 90, 70  # to take a turn that was dealt; and to find its fresh rows, or one's place among them
_FRESH_PAIR, _FRESH_LOADS = 50, 130  # to put a pair of a fresh row in its places; and to steer a turn's loads there
_PART = 12  # for a team's warp to add up one of the block's parts of a sum
_SAMPLER = 300  # for the greedy choice, and the grid barrier
_SELECTION = 250  # for each round of top-k or top-p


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

    def chain(self, instructions: float) -> float:
        """Of each thread."""
        return instructions / (self.costs.warp_instructions_per_us if self.on_gpu else self.costs.instructions_per_us)

    def _on_gpu(self, instructions: float) -> float:
        return self.chain(instructions) * self.on_gpu

    def poll(self, words: int, pollers: int) -> float:
        """Beyond the first round trip, while so many blocks each poll so many words."""
        rate = 1e3 * min(self.costs.block_poll_gb_s, self.costs.poll_gb_s / pollers)
        trips, each = max(-(-words // self.costs.words_per_trip) - 1, 0), -(-words // self.threads)
        return trips * self.trip + WORD_BYTES * words / rate + self._on_gpu(_POLL + _WORD * each)

    def fits_a_batch(self, polls: int) -> bool:
        """Whether a thread can have so many in flight together. Each brings up to two words."""
        return self.on_gpu and 2 * polls * self.threads <= self.costs.words_per_trip

    def small(self, elements: int, ops: int) -> float:
        """A loop over the block's threads."""
        return self.costs.step_us + self.chain(-(-elements // self.threads) * ops * self.costs.op_instructions)

    def multiply(self, layout: Layout, rows: int) -> float:
        """With the weights at hand. Warps with no k-tile left wait, and a tile's rows come in the matrix unit's."""
        costs, tiles, warps = self.costs, -(-rows // layout.tile_rows), self.target.consumer_warps
        turns, panels = -(-layout.slots // layout.group), layout.panels()
        columns = sum(round_up(width * layout.group, layout.k_tile * warps) for _, width in panels)
        height = tiles * layout.tile_rows
        if self.on_gpu and tiles == 1:
            height = round_up(rows, self.target.warp_lanes // 4 if layout.scaled or rows <= 8 else 16)
        issued = height * layout.code_bytes(columns) * costs.of_formats[FORMATS[layout.format].cost_key]
        folding = (self._on_gpu(_FOLD) + costs.sync_us * self.on_gpu) * folds(layout, rows)
        working = max(self.chain(issued / self.threads), issued / costs.instructions_per_us)
        return float(turns * (working + tiles * len(panels) * (self._on_gpu(_TILE) + folding)))

    def attend(self, queries: int, key: int, value: int, row_bytes: int, rows: int) -> float:
        """One task's share of a cache. With no value, it is a search, which plain FMAs score."""
        costs, target = self.costs, self.target
        if not self.on_gpu:
            issued = self.chain(rows * queries * (key + value) * costs.attention_instructions)
            return max(issued, rows * row_bytes / self.block_bandwidth) + self.small(queries * value, 2)
        if not value:
            issued = self.chain(rows * queries * key * costs.op_instructions / self.threads)
            return issued + -(-rows // 16) * (self.trip + 2 * costs.sync_us)
        served, lines = min(queries, target.attention_queries, PASS_QUERIES), target.warp_lanes // 4
        sets, warps = -(-served // lines), target.consumer_warps
        # The instructions for one channel of a tile's rows, and then for a warp's slice of the values.
        channel = sets * 16 * lines * costs.attention_instructions / target.warp_lanes
        mixing = _MIXED_TILE + channel * round_up(-(-value // warps), lines)
        whole, rest = divmod(rows, 16 * warps)
        time = 0.0
        for count, tiles in ((whole, warps), (rest > 0, min(round_up(-(-rest // 16), 4), warps))):
            trips = -(-key // 192) + -(-tiles // 4) - 1
            working = self.chain(_ROUND + sets * _SOFTMAX + channel * key + tiles * mixing) + trips * self.trip
            reading = 16 * tiles * row_bytes / (1e3 * costs.block_poll_gb_s)
            cold = 16 * tiles * row_bytes > target.attention_prefetch_bytes
            time += count * (max(working, reading) + 2 * costs.sync_us + cold * costs.memory_us)
        pairs = -(-queries * round_up(key, 32) // (2 * self.threads))
        return self.chain(_CACHE + pairs * _QUERY_PAIR) + -(-queries // served) * time

    def turn(self, norms: int = 0) -> float:
        """For one token among several, with so many panels to norm."""
        return self._on_gpu(_TURN + _NORM * norms)

    def dealing(self, words: int = 0) -> float:
        """To start a turn of a spread phase; or all of it, if it only publishes so many zeros."""
        return self.chain(_DEAL + _WORD * -(-words // self.threads))

    def finding_fresh_rows(self) -> float:
        return self.chain(_FRESH)

    def fresh_row(self, elements: int) -> float:
        """For one warp, with what the turn's loads of it cost."""
        return self.chain(_FRESH_LOADS + _FRESH_PAIR * -(-elements // (2 * self.target.warp_lanes)))

    def adding_in_team(self, terms: int) -> float:
        return self.chain(_PART * min(-(-terms // self.target.warp_lanes), self.target.consumer_warps))

    def saving(self, rows: int) -> float:
        """Before a step whose turns at its windows are spread: so many rows of each, and then a barrier."""
        waiting = self.handoff + self.poll(2 * self.target.blocks, self.target.blocks) + 4 * self.costs.sync_us
        return rows * (self.costs.memory_us + self.chain(_DEAL)) + 2 * self.trip + waiting

    def further(self, layout: Layout, rows: int) -> float:
        """What a token adds to another's pass over so many rows."""
        columns, warps = layout.padded * layout.slots, self.target.consumer_warps
        issued = round_up(rows, layout.tile_rows) * columns * self.costs.token_instructions
        products = -(-rows // 16) * -(-columns // (layout.k_tile * warps)) * bool(layout.scaled)
        return max(issued / self.costs.instructions_per_us, self._on_gpu(products * _FURTHER))

    def dispatching(self, tokens: int, slots: int) -> float:
        rounds = -(-tokens * slots * self.target.step_tokens // self.threads)
        return self._on_gpu(_DISPATCH + rounds * (_PICKS + _SLOT * slots)) + 3 * self.costs.sync_us

    def choosing(self) -> float:
        """The sampler's own work in every step, with its barriers."""
        return self._on_gpu(_SAMPLER) + 5 * self.costs.sync_us + 2 * self.costs.step_us

    def selecting(self, rows: int, by_mass: bool) -> float:
        """What top-k, or else top-p, adds to a token, where a block has so many logits."""
        target, across = self.target, self.link if self.target.ranks > 1 else self.handoff
        polls = self.poll(2 * (SELECT_BINS + target.blocks), target.blocks)
        polls += self.poll(2 * target.ranks * SELECT_BINS, target.blocks)
        each = self.handoff + across + polls + self.small(rows, 6) + self._on_gpu(_SELECTION) + 10 * self.costs.sync_us
        weighing = self.handoff + across * (target.ranks > 1) + self.small(rows, 8) + self.choosing()
        return SELECT_ROUNDS // 2 * each + by_mass * weighing
