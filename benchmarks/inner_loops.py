"""Counts a turn of each of the prompt program's inner loops in the machine code, beside the cost model's turns.

A turn is the way round a loop that has the most products, loads and stores, and otherwise the fewest instructions. So
attention's has no row masked, and scales every line's results.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import click
import networkx as nx
from machine_code import Code, gcn, sass

from kogc.abi.manifest import Manifest
from kogc.compiler.kernels import compile_cached
from kogc.compiler.model import resolve
from kogc.cost.prompts import Turn, flash_turn, product_turn
from kogc.ir import ops
from kogc.ir.prompts import PromptProgram
from kogc.ir.tiles import flash_tile, prompt_warps, query_terms
from kogc.schedule.prompts import plan_prompts
from kogc.schedule.scheduler import make_schedule
from kogc.target import Target, load_target

_PRODUCT, _BARRIER = r"\bHMMA|^v_mfma", r"\bBAR\b|^s_barrier"
_SHARED, _GLOBAL = r"\b(LDS|STS|LDSM|LDGSTS)\b|^ds_(read|write)", r"\b(LDG|LDGSTS)\b|^global_load"
_WORK = rf"{_PRODUCT}|{_SHARED}|{_GLOBAL}|\bFMUL\b|^v_mul_f32"
_FLOPS = {"nvidia": 2 * 16 * 8 * 16, "amd": 2 * 16**3}
# A lane's bytes, by the first pattern that an instruction has.
_WIDTHS = {
    r"\.128|M88\.4|MT88\.4|b128|x4|2(st64)?_b64": 16,
    r"\.64|b64|x2|2(st64)?_b32": 8,
    r"\.[US]16|short": 2,
    r"\.[US]8|byte": 1,
    "": 4,
}


def prompt_code(folder: Path, manifest: Manifest) -> Code:
    if manifest.target.vendor == "nvidia":
        return sass(folder / manifest.binary, "kog_prompt")
    return gcn((folder / "kernel.s").read_text(), "kog_prompt")


def counted_turns(code: Code, target: Target) -> list[Turn]:
    warps = prompt_warps(target)

    def size(path: list[str], pattern: str) -> int:
        names = (re.sub(r"^@\S+ ", "", text).split()[0] for text in path if re.search(pattern, text))
        widths = (next(width for each, width in _WIDTHS.items() if re.search(each, name)) for name in names)
        return warps * target.warp_lanes * sum(widths)

    return [
        Turn(warps * _FLOPS[target.vendor] * products, len(path), size(path, _SHARED), size(path, _GLOBAL))
        for path in _turns(code)
        if (products := sum(bool(re.search(_PRODUCT, text)) for text in path))
    ]


def _turns(code: Code) -> Iterator[list[str]]:
    """Of each loop that has a barrier, and no loop within it."""
    dominators, loops = nx.immediate_dominators(code.flow, 0), dict[int, set[int]]()
    for last, head in (edge for edge in code.flow.edges if edge[0] in dominators and code.flow.in_degree(edge[1]) > 1):
        above = last
        while above not in (head, 0):
            above = dominators[above]
        if above == head:
            loops.setdefault(head, {head}).update({last}, nx.ancestors(nx.restricted_view(code.flow, [head], []), last))
    for head, members in loops.items():
        if len(members & loops.keys()) > 1 or not members.intersection(code.matching(_BARRIER)):
            continue
        way = nx.DiGraph()
        for source, to in code.flow.subgraph(members).edges:
            weight = 1000 * bool(re.search(_WORK, code.instructions[source])) - 1
            way.add_edge(source, -1 if to == head else to, cost=-weight)
        yield [code.instructions[i] for i in nx.bellman_ford_path(way, head, -1, "cost")[:-1]]


def modelled_turns(program: PromptProgram, target: Target) -> dict[str, Turn]:
    turns = {}
    for module in program.modules:
        for op in (node.op for node in module.graph.nodes):
            if isinstance(op, ops.Product):
                turns[f"{op.layout.format} product"] = product_turn(target, op.layout)
            elif isinstance(op, ops.Flash) and isinstance(attend := module.cache(op.phase), ops.Attend):
                tile = flash_tile(target, attend)
                assert tile
                turns[f"attention, {tile.parts} x {tile.key}"] = flash_turn(target, tile, query_terms(attend))
    return turns


def compared(model: str, target: str) -> dict[str, tuple[Turn, list[Turn]]]:
    """Each of the cost model's turns, and the counted ones of its products whose bytes are nearest to it."""
    resolved = resolve(model, weights=False)
    chip = load_target(target, ranks=resolved.spec.tp)
    modelled = modelled_turns(plan_prompts(make_schedule(resolved.graph, resolved.weight_formats({}), chip)), chip)
    found: dict[str, tuple[Turn, list[Turn]]] = {name: (turn, []) for name, turn in modelled.items()}
    for turn in counted_turns(prompt_code(*compile_cached(resolved, chip, None)), chip):
        gaps = {
            name: (own.flops != turn.flops, abs(own[3] - turn[3]) + abs(own[2] - turn[2]))
            for name, own in modelled.items()
        }
        found[min(gaps, key=gaps.__getitem__)][1].append(turn)
    return found


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--target", "targets", multiple=True, default=["h200", "mi300x"])
def main(models: tuple[str, ...], targets: tuple[str, ...]) -> None:
    click.echo("For each matrix instruction: the most that was counted, and in brackets the cost model's.\n")
    click.echo(
        "| model | target | loop | instructions | bytes of shared memory | bytes of memory |\n" + "|---" * 6 + "|"
    )
    for model in models or ("gpt-oss-120b", "deepseek-v3"):
        for target in targets:
            chip = load_target(target)
            for name, (own, counted) in compared(model, target).items():
                products, most = own.flops / _FLOPS[chip.vendor], Turn(*map(max, zip(*counted, strict=True)))
                cells = [
                    f"{most[1] * prompt_warps(chip) / products:.1f} ({own[1] * prompt_warps(chip) / products:.1f})"
                ]
                cells += [f"{most[i] / products:.0f} ({own[i] / products:.0f})" for i in (2, 3)]
                click.echo(f"| `{model}` | `{target}` | {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
