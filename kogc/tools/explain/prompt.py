"""Predicts the time that a prompt takes, by playing the steps that only feed the caches."""

from __future__ import annotations

import math
from dataclasses import replace

from kogc.cost.pace import Pace
from kogc.ir.phases import Choose, Multiply, Phase, SignalRoute, Step
from kogc.ir.schedule import Schedule
from kogc.ir.wide import Wide
from kogc.tools.explain.simulate import Player, Times
from kogc.tools.explain.work import task_rows


def prompt_us(schedule: Schedule, load: float, tokens: int) -> float:
    """For all but the last of so many tokens. Each step is taken to cost what the middle one does."""
    pace, middle = Pace(schedule.target, load), max(tokens // 2, 1)
    if schedule.wide:
        player: Player = _WidePlayer(schedule, schedule.wide, pace, middle)
    else:
        phases = (*schedule.phases[: schedule.prompt_phases], schedule.phases[-1])
        player = Player(replace(schedule, phases=phases), pace, middle, ())
    player.play()
    return math.ceil((tokens - 1) / schedule.step_tokens) * player.play().time


class _WidePlayer(Player):
    """It plays one token's parts, and counts their work for every token. Experts are taken to be picked evenly."""

    def __init__(self, schedule: Schedule, wide: Wide, pace: Pace, tokens: int) -> None:
        self.width, self.shared, phases = wide.tokens, set[Phase](), list[Phase]()
        for phase in wide.phases:
            plan = phase.plan if not phase.first.multiply else None
            phases += (
                [replace(phase.first, steps=(*phase.first.steps, SignalRoute(*plan[:2])))] if plan else phase.parts
            )
            self.shared |= {phase.first} if phase.rest else set()
        super().__init__(replace(schedule, phases=(*phases, wide.vote), ring_bytes=wide.ring_bytes), pace, tokens, ())

    def repeats(self, phase: Phase, step: Step) -> int:
        if isinstance(step, Choose | SignalRoute):
            return 1
        again = phase in self.shared and self.pace.on_gpu and not isinstance(step, Multiply)  # for each panel
        return self.width * (len(phase.multiply.layout.panels()) if again and phase.multiply else 1)

    def product(self, phase: Phase, step: Multiply, turn: int) -> tuple[Times, Times]:
        size, time = super().product(phase, step, turn)
        if phase not in self.shared:
            return self.width * size, self.width * time
        passes, layout, costs = 1.0, step.layout, self.pace.costs
        if step.route:
            experts, slots = step.dot.experts, step.route.size
            passes = max(experts * (1 - max(1 - slots / experts, 0) ** self.width) / slots, 1)
        rows = self.per_block(
            phase, turn, lambda task: -(-task_rows(step, task) // layout.tile_rows) * layout.tile_rows
        )
        further = (self.width - passes) * rows * layout.padded * layout.slots * costs.wide_instructions
        return passes * size, passes * time + further / costs.instructions_per_us
