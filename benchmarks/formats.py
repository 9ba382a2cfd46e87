"""How fast the CPU kernel streams each weight format, as a share of this machine's read bandwidth.

The matrices are those of ir/rate.yaml. The kernel and the bandwidth probe take turns, and a share is the median of its
rounds' shares. The bytes are those of the packed format, scales included.
"""

from __future__ import annotations

import statistics

import click

from kogc.formats import FORMATS
from kogc.tools.bandwidth import BandwidthProbe
from kogc.tools.bench import decode_speed
from kogc.tools.explain.measure import RATE_TOKENS, rate_engine


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(FORMATS)))
@click.option("--threads", default=2, show_default=True)
@click.option("--rounds", default=7, show_default=True)
def main(names: tuple[str, ...], threads: int, rounds: int) -> None:
    probe = BandwidthProbe(threads)
    click.echo("| format | bits a weight | GB/s | read GB/s | share |\n|---|---|---|---|---|")
    for name in names or FORMATS:
        engine, manifest = rate_engine(name, threads)
        with engine:
            size = manifest.sizes.streams
            runs = [(size * decode_speed(engine, 1, RATE_TOKENS), probe.measure()) for _ in range(rounds)]
        ours, bandwidth = (statistics.median(each) / 1e9 for each in zip(*runs, strict=True))
        share = statistics.median(a / b for a, b in runs)
        click.echo(f"| `{name}` | {8 * size / manifest.parameters:.2f} | {ours:.1f} | {bandwidth:.1f} | {share:.0%} |")


if __name__ == "__main__":
    main()
