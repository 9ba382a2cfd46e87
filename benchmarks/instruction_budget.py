"""Counts, in the machine code, the instructions that each weight format's inner loop spends on a byte. It needs no GPU.

A turn of the loop is one warp's steps of 16 rows. The count follows the path on which nothing spins: through every
matrix instruction and the ring's bookkeeping, with a wait and a release on every turn.
Instructions of the scalar or uniform unit are left out.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import click
import networkx as nx
from machine_code import Code, gcn, sass

from kogc.compiler.kernels import compile_cached
from kogc.compiler.model import resolve
from kogc.target import load_target

# Lane-instructions a byte at full bandwidth: units x lanes x clock / sustained bytes a second.
BUDGETS = {"h200": 6.7, "mi300x": 8.1}
# Each format at the width of a model that uses it, and the share of the budget that it may take.
CASES = [("bf16", 7168, 0.15), ("bf16", 2880, 0.15), ("fp8", 7168, 0.3), ("mxfp4", 2880, 0.7), ("int4", 7168, 0.7)]
_SCALAR = r"s_|(@!?U?P\d+ )?(U[A-Z]|S2UR|R2UR|LDCU)"
_SPEC = """
params: {{vocab: 33792, hidden: {}}}
formats: {{head: '"{}"'}}
weights:
  embed: embed [vocab, hidden]
  head: head [vocab] <- [hidden]
decode: logits = head @ embed[token]
"""


def cheapest_turn(code: Code, stops: Iterable[int]) -> int:
    """The vector instructions on the cheapest cycle that passes these instructions in order."""

    def cost(source: int, *_: object) -> int:
        return not re.match(_SCALAR, code.instructions[source])

    stops = list(stops)
    legs = pairwise([*stops, stops[0]])
    return sum(nx.shortest_path_length(code.flow, start, end, weight=cost) for start, end in legs)


def _taken(code: Code) -> Code:
    """Without the jumps that skip code when no lane is active, which a working wave never takes."""
    flow = code.flow.copy()
    for i in code.matching(r"s_cbranch_execz"):
        if not any("s_sleep" in text for text in code.instructions[i : max(flow[i])]):
            flow.remove_edges_from([(i, end) for end in code.flow[i] if end > i + 1])
    return Code(code.instructions, flow)


def per_byte(stored: str, columns: int, name: str) -> tuple[float, float]:
    """Lane-instructions a byte in the consumers' loop, and in the loaders' if there are any."""
    with tempfile.TemporaryDirectory() as scratch:
        (spec := Path(scratch, "matrix.yaml")).write_text(_SPEC.format(columns, stored))
        folder, built = compile_cached(resolve(spec, weights=False), target := load_target(name), None)
    layout = built.products[0].layout
    step_bytes = layout.tile_bytes(layout.tile_rows, layout.k_tile)
    if target.vendor == "amd":
        code, depth = _taken(gcn((folder / "kernel.s").read_text())), target.flight_bytes // target.slot_bytes
        loads = code.matching(r"global_load_dwordx4 .* nt$")
        stores = [i for i in code.matching("ds_write_b128") if i > loads[0]][:depth]
        loaders = cheapest_turn(code, sorted(loads[-depth:] + stores)) / depth / 16
        return target.warp_lanes * cheapest_turn(code, code.matching("v_mfma")) / step_bytes, loaders
    code = sass(folder / "kernel.cubin")
    products = code.matching("HMMA")
    (loop,) = [loop for loop in code.loops(avoiding=r"\bBAR\b") if products[0] in loop]
    ring = sorted(loop & set(code.matching(r"SYNCS\.(ARRIVE|PHASECHK)|FENCE")))
    ring = [i for i in ring if i < products[-1]]  # later ones are copies, out of line, for a warp that has diverged
    turn_bytes = step_bytes * len(products) // (layout.k_tile // 16)
    return target.warp_lanes * cheapest_turn(code, products + ring) / turn_bytes, 0


@click.command(help=__doc__)
def main() -> None:
    click.echo("| format | columns | " + " | ".join(BUDGETS) + " | limit |\n|---|---|---|---|---|")
    for stored, columns, limit in CASES:
        counts = {name: per_byte(stored, columns, name) for name in BUDGETS}
        cells = (f"{count:.2f} ({count / BUDGETS[name]:.1%})" for name, (count, _) in counts.items())
        click.echo(f"| {stored} | {columns} | {' | '.join(cells)} | {limit:.0%} |")
    loaders = counts["mi300x"][1]
    click.echo(f"On mi300x the loaders add {loaders:.2f} ({loaders / BUDGETS['mi300x']:.0%}) in every format.")


if __name__ == "__main__":
    main()
