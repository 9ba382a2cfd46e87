"""The cost model's time for a token under the count's own assumptions: nothing waits, and all weights are at hand."""

from __future__ import annotations

from dataclasses import replace

from kogc.compiler.model import Model
from kogc.cost.pace import IDLE
from kogc.cost.simulate import step_us
from kogc.schedule.scheduler import make_schedule
from kogc.target import Target

_NEVER, _INSTANT = 1e12, 1e-6


def modelled_us(model: Model, target: Target, position: int, load_us: float, rows: int = 1) -> float:
    """`load_us` is what the count charges for a load from global memory."""
    rates = dict.fromkeys(("read_gb_s", "poll_gb_s", "block_poll_gb_s"), _NEVER)
    latencies = dict.fromkeys(("handoff_us", "link_us"), (_INSTANT, _INSTANT)) | {"load_us": (load_us, load_us)}
    costs = replace(target.costs, memory_us=_INSTANT, **rates, **latencies)  # type: ignore[arg-type]
    schedule = make_schedule(model.graph, model.weight_formats({}), target)
    return step_us(replace(schedule, target=replace(target, costs=costs)), IDLE, position, rows)
