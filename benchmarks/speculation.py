"""Times drafts and shared steps on `cpu`, each beside plain decoding of the same text in the same round."""

from __future__ import annotations

import statistics
import time
from dataclasses import replace
from typing import NamedTuple

import click

import kogc
from kogc.abi.structs import NO_DRAFTS
from kogc.hub.repository import Repository
from kogc.runtime.run import KernelBackend
from kogc.text import Text
from kogc.tools.bench import decode_rates

_MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
_FUNCTION = """def summarise(records, limit):
    totals = {}
    for record in records:
        if record["amount"] is None:
            continue
        key = record["customer"].strip().lower()
        totals[key] = totals.get(key, 0) + record["amount"]
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    lines = []
    for name, total in ranked[:limit]:
        lines.append(f"{name}: {total:.2f}")
    return "\\n".join(lines)
"""


class Case(NamedTuple):
    draft: str
    prompts: tuple[str, ...]


CASES = {
    "editing": Case(
        "lookup",
        (
            f"Rename `totals` to `sums` in this function, and give the whole function.\n\n```python\n{_FUNCTION}```",
            f"Add type hints and a docstring to this function.\n\n```python\n{_FUNCTION}```",
        ),
    ),
    "prose": Case(
        "lookup",
        ("Write a short story about a lighthouse keeper.", "Explain why the seasons change, for a curious adult."),
    ),
    "new code": Case(
        _MODEL.format("135M"),
        (
            "Write a Python function that merges two sorted lists into one.",
            "Write a Python class for a stack, with push, pop and peek.",
        ),
    ),
}


def timed(engine: kogc.Engine, ids: list[int], tokens: int, drafts: bool) -> tuple[list[int], float]:
    """The tokens, and their rate from the first on. One engine serves both ways, so the weights are in memory once."""
    backend = engine._backend
    assert isinstance(backend, KernelBackend)
    own = backend.sharing
    backend.sharing = own if drafts else replace(own, drafter=NO_DRAFTS)
    made, times = zip(*((token, time.perf_counter()) for token in engine.generate(ids, tokens)), strict=True)
    backend.sharing = own
    return list(made), (len(made) - 1) / (times[-1] - times[0])


def drafting(name: str, case: Case, tokens: int, rounds: int) -> None:
    text = Text(Repository.named(model := _MODEL.format("1.7B")))
    with kogc.load(model, target="cpu", context=2048, draft=case.draft) as engine:
        for number, prompt in enumerate(case.prompts, 1):
            ids, rows = text.encode(text.chat(prompt)[0], False), list[tuple[float, float, float]]()
            for _ in range(rounds):
                made, fast = timed(engine, ids, tokens, True)
                steps, (expected, plain) = engine.steps, timed(engine, ids, tokens, False)
                assert made == expected
                rows.append((plain, fast, fast / plain))
            plain, fast, ratio = map(statistics.median, zip(*rows, strict=True))
            figures = f"{len(made)} | {len(made) / steps:.2f} | {plain:.1f} | {fast:.1f} | {ratio:.2f}x"
            click.echo(f"| {name}, {number} | {case.draft.rpartition('/')[2]} | {figures} |")


def sharing(tokens: int, rounds: int) -> None:
    engines = [kogc.load(_MODEL.format("360M"), target="cpu", context=2048, draft="off", parallel=n) for n in (1, 4, 8)]
    rows = [[decode_rates(engine, 1, tokens).tokens_per_s for engine in engines] for _ in range(rounds)]
    for place, engine in enumerate(engines):
        speed, ratio = (statistics.median(row[place] / (row[0] if each else 1) for row in rows) for each in (0, 1))
        click.echo(f"| {engine.parallel} at once | {speed:.1f} | {ratio:.2f}x |")
        engine.close()


@click.command(help=__doc__)
@click.argument("only", nargs=-1, type=click.Choice([*CASES, "parallel"]))
@click.option("--tokens", default=128, show_default=True, help="The most in an answer.")
@click.option("--rounds", default=3, show_default=True, help="The median is reported.")
def main(only: tuple[str, ...], tokens: int, rounds: int) -> None:
    click.echo("| task | draft | tokens | a step | plain, tokens/s | with drafts | ratio |")
    for name, case in CASES.items():
        if name in only or not only:
            drafting(name, case, tokens, rounds)
    if "parallel" in only or not only:
        sharing(tokens, rounds)


if __name__ == "__main__":
    main()
