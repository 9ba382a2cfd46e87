"""An account as one self-contained page, with one layer's dataflow and its timeline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jinja2

from kogc.base.errors import KogcError
from kogc.base.files import DATA
from kogc.cost.simulate import Span
from kogc.ir import ops
from kogc.ir.graph import Node
from kogc.ir.instructions import Attention, MatMul, SignalRoute, published
from kogc.ir.phases import Phase
from kogc.tools.explain import text
from kogc.tools.explain.account import Account

_BOX, _GAP, _ROW = 84, 22, 80  # pixels
_WIDTH = 1080
_LETTER = 6.6


class _Box(NamedTuple):
    x: int
    y: int
    kind: str
    name: str
    details: list[str]


class _Arrow(NamedTuple):
    source: _Box
    sink: _Box
    kind: str
    label: str


def layer_of(account: Account, asked: int | None) -> int | None:
    """By default, the middle one."""
    layers = sorted({line.layer for line in account.lines if line.layer is not None})
    if asked is not None and asked not in layers:
        raise KogcError(f"there is no layer {asked}" + (f"; they are 0 to {layers[-1]}" if layers else ""))
    return asked if asked is not None or not layers else layers[len(layers) // 2]


def as_page(account: Account, title: str, layer: int | None) -> str:
    numbers = [number for number, line in enumerate(account.lines) if line.layer == layer]
    numbers = list(range(numbers[0], numbers[-1] + 1))
    boxes, arrows = _dataflow(account, numbers)
    spans = [[span for span in token.spans if span.phase in numbers] for token in (account.idle, account.loaded)]
    longest = max(max(span.end for span in each) - min(span.start for span in each) for each in spans)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["fitted"] = _fitted
    return environment.from_string((DATA / "templates" / "explain.html").read_text(encoding="utf-8")).render(
        title=title,
        target=account.schedule.target,
        layer=layer,
        summary=text.summary(account),
        meanings={"streaming": "weights streaming in", **text.MEANINGS},
        boxes=boxes,
        arrows=arrows,
        box=_BOX,
        width=_WIDTH,
        timelines=[_timeline(account, each, _WIDTH / longest) for each in spans],
        tables=[
            (text.HEADINGS, text.phase_rows(account.lines)),
            (("the mean block", *text.HEADINGS[-2:]), text.time_rows(account)),
        ],
    )


def _fitted(name: str, pixels: float) -> str:
    room = int(pixels / _LETTER)
    return name if len(name) <= room else name[: room - 1] + "…" if room > 2 else ""


def _kind(phase: Phase) -> str:
    kinds = {MatMul: "matrices", Attention: "attention"}
    return next((kinds[type(instruction)] for instruction in phase.instructions if type(instruction) in kinds), "maths")


def _dataflow(account: Account, numbers: Sequence[int]) -> tuple[list[_Box], list[_Arrow]]:
    """A phase stands one column after the last whose result it takes."""
    schedule, boxes, arrows = account.schedule, list[_Box](), list[_Arrow]()
    made, heights = dict[Node, _Box](), Counter[int]()
    for number in numbers:
        phase, line = schedule.decode.phases[number], account.lines[number]
        routes = [
            instruction.route
            for instruction in phase.instructions
            if isinstance(instruction, MatMul) and instruction.route
        ]
        taken = {node: "collective" if isinstance(node.op, ops.Exchange) else "hand-off" for node in phase.waits()}
        taken = dict.fromkeys(routes, "local") | taken
        x = max((made[node].x + _BOX + _GAP for node in taken if node in made), default=0)
        details = [f"{line.blocks} blocks", text.size_text(line.streamed_bytes) if line.streamed_bytes else ""]
        boxes.append(box := _Box(x, 44 + _ROW * heights[x], _kind(phase), phase.name, details))
        heights[x] += 1
        for (source, kind), nodes in groupby((n for n in taken if n in made), lambda n: (made[n], taken[n])):  # noqa: B023
            arrows.append(_Arrow(source, box, kind, ", ".join(map(schedule.graph.name, nodes))))
        results = [node for instruction in phase.instructions for node in published(instruction)]
        results += [instruction.route for instruction in phase.instructions if isinstance(instruction, SignalRoute)]
        made |= dict.fromkeys(results, box)
    return boxes, arrows


def _timeline(account: Account, spans: list[Span], scale: float) -> dict[str, Any]:
    start, blocks = min(span.start for span in spans), sorted({span.block for span in spans})
    end = max(span.end for span in spans) - start

    def bar(first: float, last: float, **rest: object) -> dict[str, object]:
        return {
            "x": round((first - start) * scale, 1),
            "width": round((last - first) * scale, 1),
            "us": last - first,
            **rest,
        }

    first = [span for span in spans if span.block == blocks[0] and span.activity != "streaming"]
    phases = [list(own) for _, own in groupby(first, lambda span: span.phase)]
    tick = next(
        instruction * 10**power
        for power in range(-1, 9)
        for instruction in (1, 2, 5)
        if instruction * 10**power * scale > 70
    )
    return {
        "us": end,
        "blocks": blocks,
        "phases": [bar(own[0].start, own[-1].end, name=account.lines[own[0].phase].name) for own in phases],
        "bars": [
            bar(
                span.start,
                span.end,
                row=blocks.index(span.block),
                kind=span.activity,
                name=account.lines[span.phase].name,
            )
            for span in spans
        ],
        "ticks": [(round(i * tick * scale, 1), f"{i * tick:g}") for i in range(int(end / tick) + 1)],
    }
