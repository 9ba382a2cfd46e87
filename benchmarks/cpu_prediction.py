"""`kogc explain` beside `kogc bench` on this CPU.

They take turns, and the error is the median of the rounds', because a shared machine's bandwidth drifts.
"""

from __future__ import annotations

import statistics

import click

from kogc.api.loader import Options, open_engine
from kogc.compiler.model import resolve
from kogc.tools.bench import decode_speed
from kogc.tools.explain.account import account_for
from kogc.tools.explain.measure import measured_here

CASES = [  # a model, its checkpoint, the context and the tokens to time
    ("HuggingFaceTB/SmolLM2-135M-Instruct", None, 1, 64),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", None, 1000, 64),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", None, 1, 64),
    ("ibm-granite/granite-3.1-1b-a400m-instruct", None, 1, 64),
    ("gpt-oss-20b", "random", 1, 8),
]


def compare(name: str, checkpoint: str | None, context: int, tokens: int, rounds: int) -> str:
    model, runs = resolve(name, checkpoint), []
    engine, manifest = open_engine(model, Options("cpu"))
    assert manifest
    with engine:
        for _ in range(rounds):
            measured, formats = decode_speed(engine, context, tokens), model.open_weights().formats()
            account = account_for(model, manifest.target, formats, context + tokens // 2, measured_here)
            runs.append((measured, statistics.mean(account.facts["predicted_tokens_per_s"])))
    measured, predicted = map(statistics.median, zip(*runs, strict=True))
    error = statistics.median(b / a - 1 for a, b in runs)
    return f"| {name.rpartition('/')[2]} | {context:,} | {measured:.1f} | {predicted:.1f} | {error:+.0%} |"


@click.command(help=__doc__)
@click.option("--rounds", default=5, show_default=True)
@click.option("--only", default="", metavar="TEXT", help="Run just the models whose name holds this.")
def main(rounds: int, only: str) -> None:
    click.echo("| model | context | measured, tokens/s | predicted | error |\n|---|---|---|---|---|")
    for case in (case for case in CASES if only.lower() in case[0].lower()):
        click.echo(compare(*case, rounds))


if __name__ == "__main__":
    main()
