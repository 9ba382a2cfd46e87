"""Plays a program on all of a rank's blocks, with a clock for each one's consumers and a level for its ring.

The stream is a fluid: it fills at the block's share of the bandwidth, until the ring is full or a route is unknown.
A value arrives one latency after its last owner has published it. All ranks are taken to keep in step.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogc.abi.structs import BLOCK_DRAFTER
from kogc.cost.pace import MIDDLE, Pace
from kogc.cost.work import cache_rows, is_needless, maths_of, polled_words, streamed_bytes, task_rows
from kogc.ir import ops
from kogc.ir.axes import size_of
from kogc.ir.graph import Node, cache_of, reduced_axes
from kogc.ir.instructions import (
    Append,
    Attention,
    Compute,
    FreshRow,
    Instruction,
    LoadState,
    MatMul,
    ReceiveRows,
    Rejoin,
    Sample,
    SelectRows,
    SignalRoute,
    Sync,
    awaited,
    is_long_reduction,
    keeps_step,
    polls_with,
    published,
)
from kogc.ir.phases import Phase, dealing_order, has_spread_window
from kogc.ir.places import Partition, Task
from kogc.ir.schedule import Program, Schedule
from kogc.ir.sizes import POLLED_TOKENS, SHORT_OPERAND_WORDS

Times = NDArray[np.float64]  # one for each block
Activity = Literal["weights", "matrices", "attention", "maths", "polling", "hand-off", "collective", "streaming"]
# What consumers do. `weights` is waiting for them to arrive; `streaming` is the producer's, and goes on meanwhile.
ACTIVITIES: tuple[Activity, ...] = ("weights", "matrices", "attention", "maths", "polling", "hand-off", "collective")
_SELECTION_ROUNDS, _ROWS = 4, (4, 16)


class Span(NamedTuple):
    block: int
    phase: int
    activity: Activity
    start: float
    end: float


@dataclass
class Token:
    """One token of a long run, in microseconds."""

    time: float = 0
    phases: list[dict[Activity, float]] = field(default_factory=list)  # the mean over blocks
    spans: list[Span] = field(default_factory=list)

    def total(self, activity: Activity) -> float:
        return sum(phase.get(activity, 0) for phase in self.phases)


def simulate(schedule: Schedule, load: float, tokens: int, watched: Sequence[int] = ()) -> Token:
    """With so many tokens in the caches. The watched blocks leave spans."""
    return _Player(schedule, schedule.decode, Pace(schedule.target, load), tokens, watched).steady()


def prompt_us(schedule: Schedule, load: float, tokens: int) -> float:
    """For all but the last of so many tokens. Each step is taken to cost what the middle one does."""
    widest = schedule.programs[-1]
    feeding = replace(widest, phases=(*widest.phases[: widest.prompt_phases], widest.phases[-1]))
    step = _Player(schedule, feeding, Pace(schedule.target, load), max(tokens // 2, 1), (), False).steady()
    return math.ceil((tokens - 1) / widest.tokens) * step.time


def step_us(schedule: Schedule, load: float, tokens: int, rows: int) -> float:
    """Of a step that samples so many rows, with so many tokens in the caches."""
    program = replace(schedule.programs[-1 if rows > 1 else 0], tokens=rows)
    return _Player(schedule, program, Pace(schedule.target, load), tokens, ()).steady().time


class DraftCosts(NamedTuple):
    """As shares of a decoding step."""

    steps: tuple[tuple[int, float], ...]  # of the model, for a few numbers of rows
    draft: float  # a learned drafter's step


def draft_costs(schedule: Schedule) -> DraftCosts:
    """With nothing in the caches."""
    counts, plain = sorted({min(rows, schedule.step_tokens) for rows in _ROWS} - {1}), step_us(schedule, MIDDLE, 1, 1)
    steps = ((rows, round(float(step_us(schedule, MIDDLE, 1, rows) / plain), 2)) for rows in counts)
    drafter, its_rows = schedule.drafter, counts[0] if schedule.drafter_kind == BLOCK_DRAFTER else 1
    drafting = step_us(drafter, MIDDLE, 1, its_rows) if drafter else 0
    return DraftCosts(((1, 1.0), *steps), round(float(drafting / plain), 2))


@functools.lru_cache(maxsize=256)
def _rounds(partition: Partition) -> list[list[Task]]:
    """Every block's first task, then every second one, and so on."""
    rounds, counts = list[list[Task]](), dict[int, int]()
    for task in partition.tasks:
        counts[task.block] = turn = counts.get(task.block, -1) + 1
        rounds += [[]] * (turn == len(rounds))
        rounds[turn].append(task)
    return rounds


def _dealt(phase: Phase, tokens: int, blocks: int) -> list[list[Task]]:
    """The same for a spread phase's turns, as templates/gpu/deal.h deals them."""
    order = [task for task in dealing_order(phase) for _ in range(tokens)]
    turns = [task._replace(block=number % blocks) for number, task in enumerate(order)]
    return [turns[first : first + blocks] for first in reversed(range(0, len(turns), blocks))]


class _Turn(NamedTuple):
    """A round of tasks."""

    number: int
    tasks: list[Task]
    busy: Times  # 1 for each block that takes the instructions
    began: Times


class _Player:
    """It plays one token's turns, and counts their work for every token. Experts are taken to be picked evenly."""

    def __init__(
        self,
        schedule: Schedule,
        program: Program,
        pace: Pace,
        tokens: int,
        watched: Sequence[int],
        samples: bool = True,
    ) -> None:
        self.samples = samples
        self.schedule, self.program, self.target = schedule, program, schedule.target
        self.pace, self.tokens, self.watched = pace, tokens, watched
        self.clock, self.fetched, self.used, self.resumes = (np.zeros(self.target.blocks) for _ in range(4))
        self.ring = program.ring_bytes + self.target.flight_bytes * (
            self.target.producer_warps > 1
        )  # loaders' registers
        self.arrives: dict[Node, float] = {}
        self._cached: dict[object, Any] = {}
        self.routes: dict[Node, Times] = {}  # how far the stream can go without each
        self.length = np.zeros(self.target.blocks)
        for phase in program.phases:
            for instruction in (instruction for instruction in phase.instructions if isinstance(instruction, MatMul)):
                if instruction.route:
                    self.routes.setdefault(instruction.route, self.length)
                self.length = self.length + sum(
                    self.product(phase, instruction, i)[0] for i in range(len(_rounds(phase.taken)))
                )
        self.share = np.minimum(pace.bandwidth * self.length / max(self.length.sum(), 1), pace.block_bandwidth)
        self.token, self.unknown = Token(), list[tuple[Node, Times]]()

    def steady(self) -> Token:
        self.play()  # the first step starts with empty rings
        return self.play()

    def play(self) -> Token:
        self.token, start, used = Token(), self.clock.max(), self.used.copy()
        self.unknown = [(route, used + lap * self.length + at) for lap in (0, 1) for route, at in self.routes.items()]
        self.cache_bytes = 0
        saves = any(map(has_spread_window, self.program.phases))
        for phase in self.program.phases:
            self.token.phases.append({})
            self._repeats: float = 1
            self._spend("maths", self.pace.costs.phase_us)
            if saves and phase is self.program.phases[0]:
                self._spend("hand-off", self.pace.saving(self.program.tokens - 1))
            for turn, tasks in enumerate(self._rounds(phase)):
                self._tasks(phase, turn, tasks)
        self.token.time = max(self.clock.max() - start, (self.length.sum() + self.cache_bytes) / self.pace.bandwidth)
        self.token.spans = [span._replace(start=span.start - start, end=span.end - start) for span in self.token.spans]
        return self.token

    def _rounds(self, phase: Phase) -> list[list[Task]]:
        """Which it keeps, so that each has an identity."""
        if (key := (phase.taken, "dealt" if phase.spread else "own")) not in self._cached:
            dealt = phase.spread and _dealt(phase, self.program.tokens, self.target.blocks)
            self._cached[key] = dealt or _rounds(phase.taken)
        return self._cached[key]  # type: ignore[no-any-return]

    def _tokens_in(self, phase: Phase) -> int:
        """The most that a block takes through a task."""
        return -(-self.program.tokens // phase.takers)

    def _repeats_of(self, phase: Phase, instruction: Instruction, team: int, in_fill: bool) -> float:
        """How often a task takes an instruction, but for its waiting and its streaming."""
        tokens, matmul = self._tokens_in(phase), phase.matmul
        if isinstance(instruction, SignalRoute) or (phase.spread and not team):
            return 1
        if isinstance(instruction, Sample):
            return tokens if self.samples else 1
        if not (matmul and in_fill and self.pace.on_gpu and self.program.tokens > 1):
            return -(-tokens * team // self.pace.threads) if team else tokens
        panels = len(matmul.layout.panels())
        if phase.sharing == "by expert" and phase.polls_ahead and panels == 1 and matmul.route:
            return min(tokens, 1 + tokens / matmul.route.size)  # a token's picks lie together, and share an operand
        return tokens * (1 if instruction is matmul else panels)

    def _per_block(self, tasks: Sequence[Task], values: Any) -> Times:
        spread = np.zeros(self.target.blocks)
        spread[[task.block for task in tasks]] = values
        return spread

    def product(self, phase: Phase, instruction: MatMul, turn: int) -> tuple[Times, Times]:
        """Each block's bytes, and its time if they are at hand."""
        (size, time, further), tokens = self._one_pass(phase, instruction, turn), self._tokens_in(phase)
        passes = 1.0
        if instruction.route and self.pace.on_gpu and not phase.follows_runs:
            passes = tokens
        elif instruction.route:
            experts, slots = instruction.dot.experts, instruction.route.size
            passes = max(experts * (1 - max(1 - slots / experts, 0) ** tokens) / slots, 1)
        return passes * size, passes * time + (tokens - passes) * further

    def _one_pass(self, phase: Phase, instruction: MatMul, turn: int) -> tuple[Times, Times, Times]:
        """The same for one token, and then the time that a further one adds."""
        if (
            key := (phase.taken, turn, instruction.layout, *(row_set for _, row_set in instruction.dots))
        ) not in self._cached:
            rows = [task_rows(instruction, task) for task in _rounds(phase.taken)[turn]]
            costs = {
                count: (
                    streamed_bytes(instruction.layout, count),
                    self.pace.multiply(instruction.layout, count),
                    self.pace.further(instruction.layout, count),
                )
                for count in set(rows)
            }
            columns = zip(*map(costs.__getitem__, rows), strict=True)
            self._cached[key] = tuple(self._per_block(_rounds(phase.taken)[turn], each) for each in columns)
        return self._cached[key]  # type: ignore[no-any-return]

    def _tasks(self, phase: Phase, turn: int, tasks: list[Task]) -> None:
        if (key := (id(tasks), "busy")) not in self._cached:
            self._cached[key] = self._per_block(tasks, 1)
        busy, began, prelude = self._cached[key], self.clock.copy(), phase.prelude
        takers = busy
        if phase.spread:
            busy, takers = self._deal(phase, tasks, busy)
        team = prelude[-1].team if prelude and isinstance(prelude[-1], Rejoin) else 0
        if prelude:
            self._turn(phase, prelude[:-1], team, _Turn(turn, tasks, takers, began), False)
            self._repeats = 1
            self._spend("maths", takers * self.pace.costs.sync_us)
        own, rest = _Turn(turn, tasks, busy, began), phase.instructions[len(prelude) :]
        at = rest.index(phase.matmul) + 1 if phase.matmul else 0
        self._turn(phase, rest[:at], 0, own, True)
        if self._turn(phase, rest[at:], phase.team, own, False) and not phase.runs_on:
            self._repeats = 1 if phase.team else self._repeats_of(phase, Sync(), 0, False)
            self._spend("maths", busy * self.pace.costs.sync_us)

    def _deal(self, phase: Phase, tasks: list[Task], busy: Times) -> tuple[Times, Times]:
        """Starts a spread phase's turns. It gives the blocks that go on, and those that have fresh rows to make."""
        self._repeats, attention, chunk = 1, phase.instructions[-1], self.target.attention_chunk
        if not isinstance(attention, Attention):
            self._spend("maths", busy * self.pace.dealing())
            return busy, busy
        cache = cache_of(attention.node)
        live = self._per_block(tasks, [cache_rows(attention, task, chunk, self.tokens) > 0 for task in tasks])
        newest = (self.tokens - 1) // cache.every % cache.window // chunk % cache.splits
        fresh = live * self._per_block(tasks, [task.item % cache.splits == newest for task in tasks])
        zeros = attention.node.size // len(phase.partition.tasks)
        starting = live * self.pace.dealing() + (live + fresh) * self.pace.finding_fresh_rows()
        self._spend("maths", starting + (busy - live) * self.pace.dealing(zeros))
        return live, fresh

    def _turn(self, phase: Phase, instructions: Sequence[Instruction], team: int, own: _Turn, in_fill: bool) -> bool:
        """False if the task ends early."""
        pace, busy, tokens = self.pace, own.busy, self._tokens_in(phase)
        longer = pace.threads // team if team else 1  # for each of a team's threads
        has_barriers = not team or keeps_step(team, instructions, self.target)
        in_flight, has_polled = 0, False  # a thread's polls that share a round trip; a table's loads share one too
        for before, instruction in pairwise([Sync(), *instructions]):
            if isinstance(instruction, Append) and is_needless(instruction.node, self.tokens):
                return False
            self._repeats = self._repeats_of(phase, instruction, team, in_fill)
            if isinstance(instruction, Sync) and not has_barriers:
                continue
            working = 0.0
            if maths := maths_of(self.schedule, phase, instruction):
                norms = len(instruction.layout.panels()) if isinstance(instruction, MatMul) and instruction.norm else 0
                small = pace.small(maths.elements * longer, maths.ops) + pace.turn(norms) * (self.program.tokens > 1)
                is_loaded = has_polled and isinstance(instruction, Compute) and instruction.is_table
                working = small + pace.trip * (maths.loads and not is_loaded)
            words = polled_words(self.schedule, phase, instruction, self.tokens)
            if words and not isinstance(instruction, Sample):
                early = isinstance(instruction, ReceiveRows) and phase.matmul and phase.sharing == "apart"
                trips = self._trips(phase, words, working) / self._repeats if instruction is phase.matmul else 1
                follows, has_polled = polls_with(instruction, before), True
                in_flight = in_flight * follows + words * longer // pace.threads + len(awaited(instruction))
                trips *= not (follows and pace.fits_a_batch(in_flight))
                self._receive(awaited(instruction), busy, own.began if early else None, trips)
                self._spend("polling", busy * pace.poll(words * min(longer, tokens), int(busy.sum()) or 1))
            if maths:
                self._spend("maths", busy * working)
            self._instruction(phase, instruction, team, own)
            for node in published(instruction):
                latency = pace.link if isinstance(node.op, ops.Exchange) else pace.handoff
                done = self.clock * self._cached[id(own.tasks), "busy"]
                self.arrives[node] = max(self.arrives.get(node, 0), done.max() + latency)
        return True

    def _trips(self, phase: Phase, words: int, putting: float) -> float:
        """The round trips that a matmul waits for, over all its tokens. Each operand is put in place in so long."""
        matmul, pace, tokens = phase.matmul, self.pace, self._tokens_in(phase)
        if not (matmul and phase.polls_ahead and pace.on_gpu):
            return self._repeats
        if matmul.route:  # an expert's products hide the next one's polls
            return 1
        if len(matmul.layout.panels()) == 1 and words <= SHORT_OPERAND_WORDS * pace.threads:
            return -(-tokens // POLLED_TOKENS)
        return 1 + (tokens - 1) * max(1 - putting / pace.trip, 0)

    def _receive(self, nodes: Sequence[Node], busy: Times, polled_early: Times | None, trips: float) -> None:
        """A poll takes a round trip even if its word is there, unless an early poll has seen it, or it shares one."""
        last = max(nodes, key=self.arrives.__getitem__)
        trip = self.pace.trip * (trips > 0) * (1 if polled_early is None else polled_early < self.arrives[last])
        activity: Activity = "collective" if isinstance(last.op, ops.Exchange) else "hand-off"
        self._spend(activity, busy * np.maximum(self.arrives[last] - self.clock - trip, 0))
        self._spend("polling", busy * trip * trips)

    def _instruction(self, phase: Phase, instruction: Instruction, team: int, own: _Turn) -> None:
        pace, costs, busy = self.pace, self.pace.costs, own.busy
        match instruction:
            case Sync(in_warp=False):
                self._spend("maths", busy * costs.sync_us)
            case Compute(node) if is_long_reduction(node):
                across = pace.adding_in_team(size_of(reduced_axes(node))) if team else costs.sync_us
                self._spend("maths", busy * (costs.step_us + across))
            case FreshRow(Node(op=ops.Attend() as attend)):
                elements = size_of(attend.key) + size_of(attend.value) * (not attend.inside)
                self._spend("attention", busy * pace.fresh_row(elements))
            case LoadState(node):
                self.cache_bytes += 2 * phase.locals[node].bytes * int(busy.sum())
                self._spend("maths", busy * (pace.trip + phase.locals[node].bytes / pace.block_bandwidth))
            case SelectRows() if words := polled_words(self.schedule, phase, instruction, self.tokens):
                self._spend("attention", busy * _SELECTION_ROUNDS * (pace.small(words, 3) + 4 * costs.sync_us))
            case SignalRoute(route):
                self._spend("maths", pace.dispatching(self.program.tokens, route.size) * (self.program.tokens > 1))
                self.resumes = np.where(self.fetched >= self.unknown[0][1], self.clock + costs.memory_us, self.resumes)
                self.unknown.pop([each for each, _ in self.unknown].index(route))
            case MatMul():
                self._matmul(*self.product(phase, instruction, own.number))
            case Attention():
                self._attend(instruction, own, phase.spread)
            case Sample():
                self._grid_barrier(instruction)

    def _matmul(self, size: Times, issuing: Times) -> None:
        pace = self.pace
        rate = np.minimum(np.maximum(self.share, pace.bandwidth * size / max(size.sum(), 1)), pace.block_bandwidth)
        missing = self.used + size - self.fetched
        arriving = np.where(missing > 0, np.maximum(self.resumes - self.clock, 0) + missing / np.maximum(rate, 1), 0)
        self.used = self.used + size
        self._spend("weights", np.maximum(arriving - issuing, 0), rate)
        self._spend("matrices", issuing, rate)
        self.fetched = np.maximum(self.fetched, self.used)

    def _attend(self, instruction: Attention, own: _Turn, dealt: bool) -> None:
        cache, chunk, tasks = cache_of(instruction.node), self.target.attention_chunk, own.tasks
        shape = size_of(cache.query), size_of(cache.key), size_of(cache.value) if isinstance(cache, ops.Attend) else 0
        rows = [cache_rows(instruction, task, chunk, self.tokens) for task in tasks]
        times = {count: self.pace.attend(*shape, instruction.chunk_bytes // chunk, count) for count in set(rows)}
        readers = self.program.tokens if dealt else 1  # of which all but one find the rows in L2
        self.cache_bytes += (size := sum(rows) * instruction.chunk_bytes // chunk // readers)
        self.resumes = np.maximum(self.resumes, self.clock) + size / self.pace.bandwidth  # the streams give way
        self._spend("attention", own.busy * self._per_block(tasks, [times[count] for count in rows]))

    def _grid_barrier(self, instruction: Sample) -> None:
        pace, barriers = self.pace, self.pace.choosing()
        self._spend("hand-off", self.clock.max() + pace.handoff * self._repeats - self.clock)
        self._spend("polling", pace.poll(4 * self.target.blocks, 1 if instruction.across else self.target.blocks))
        self._spend("maths", barriers)
        if instruction.across:
            self._spend("collective", (pace.link + barriers) * self._repeats)

    def _spend(self, activity: Activity, time: Times | float, rate: Times | None = None) -> None:
        """Consumers do something, while producers fill the ring. A CPU prefetches only while it waits or multiplies."""
        time = time * (self._repeats if activity in ("maths", "polling", "attention") else 1)
        start, self.clock, before = self.clock, self.clock + time, self.fetched
        if self.pace.on_gpu or activity not in ("maths", "attention"):
            rate, begins = self.share if rate is None else rate, np.maximum(start, self.resumes)
            limit = np.minimum(self.used + self.ring, self.unknown[0][1]) if self.unknown else self.used + self.ring
            self.fetched = np.maximum(np.minimum(before + rate * np.maximum(self.clock - begins, 0), limit), before)
        spent, phase = self.token.phases[-1], len(self.token.phases) - 1
        spent[activity] = spent.get(activity, 0) + float((self.clock - start).mean())
        for block in self.watched:
            if self.clock[block] > start[block]:
                self.token.spans.append(Span(block, phase, activity, start[block], self.clock[block]))
            if rate is not None and (filled := self.fetched[block] - before[block]) > 0:
                self.token.spans.append(
                    Span(block, phase, "streaming", begins[block], begins[block] + filled / rate[block])
                )
