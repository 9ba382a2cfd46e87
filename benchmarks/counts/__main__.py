"""`make counts`: prints each kernel's counts, and fails if one has grown past its value in limits.yaml."""

from __future__ import annotations

import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import yaml

from counts.model import modelled_us
from counts.step import Count, Token, count_token, total
from kogc.base.host import usable_cores
from kogc.compiler.kernels import compile_cached
from kogc.compiler.model import resolve
from kogc.target import load_target

_POSITION, _LIMITS = 1000, Path(__file__).with_name("limits.yaml")
_KERNEL = re.compile(r"(.+) on (.+?)(?:, ([1-9]\d*) tokens)?")
_HEADING = "# The most that `make counts` allows for a token. `make counts COUNTS=--update` writes this file.\n"


def counted(kernel: str) -> tuple[Token, list[str], float]:
    """Also gives each phase's name, and the cost model's time."""
    named = _KERNEL.fullmatch(kernel)
    assert named
    name, target, rows = named[1], named[2], int(named[3] or 1)
    model = resolve(name, weights=False)
    folder, manifest = compile_cached(model, load_target(target, ranks=model.spec.tp), None)
    if rows > manifest.step_tokens:
        raise click.ClickException(f"{kernel}: a step holds only {manifest.step_tokens}")
    token, titles = count_token(folder, manifest, _POSITION, rows), manifest.phases
    names = [title.rpartition(": ")[2] for title in titles[manifest.programs[0].phases * (rows > 1) :]]
    return token, names, modelled_us(model, manifest.target, _POSITION, token.load_us, rows)


def limits_of(token: Token) -> dict[str, int]:
    return {name: value for name, value in total(token.phases)._asdict().items() if name != "cycles"}


def exceeded(token: Token, limits: dict[str, int]) -> list[str]:
    counts = limits_of(token)
    return [f"{name} grew from {most:,} to {counts[name]:,}" for name, most in limits.items() if counts[name] > most]


def table(token: Token, names: list[str]) -> str:
    by_name: dict[str, list[Count]] = {}
    for name, count in zip(names, token.phases, strict=False):
        by_name.setdefault(name, []).append(count)
    lines = [f"  {'phase':28}{'times':>6}{'instructions':>14}{'barriers':>10}{'loads':>8}{'us':>8}"]
    for name, counts in (*by_name.items(), ("a step", token.phases)):
        instructions, barriers, loads, cycles = total(counts)
        figures = f"{instructions:14,}{barriers:10,}{loads:8,}{cycles / token.megahertz:8.1f}"
        lines.append(f"  {name:28.28}{len(counts):6,}{figures}")
    return "\n".join(lines)


@click.command(help=__doc__)
@click.argument("kernels", nargs=-1, metavar="['MODEL on TARGET[, N tokens]']...")
@click.option("--update", is_flag=True, help="Make these counts the limits.")
@click.option("--limits", "path", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=_LIMITS)
def main(kernels: tuple[str, ...], update: bool, path: Path) -> None:
    limits, faults = yaml.safe_load(path.read_text(encoding="utf-8")) or {}, list[str]()
    if wrong := [each for each in kernels if not _KERNEL.fullmatch(each)]:
        raise click.BadParameter(f"`{wrong[0]}` is not like 'laneformer-2b on h200', or 'qwen3-8b on h200, 4 tokens'")
    click.echo("Instructions, barriers and dependent loads are counted, and microseconds estimated. No GPU ran this.")
    with ProcessPoolExecutor(usable_cores()) as pool:
        for kernel, (token, names, modelled) in zip(
            kernels or limits, pool.map(counted, kernels or limits), strict=True
        ):
            click.echo(f"\n{kernel}, at position {_POSITION:,}\n{table(token, names)}")
            click.echo(f"  {'the cost model, with no waits':66}{modelled:8.1f}")
            if update:
                limits[kernel] = limits_of(token)
            faults += [f"{kernel}: {each}" for each in exceeded(token, limits.get(kernel, {}))]
    if update:
        path.write_text(_HEADING + yaml.safe_dump(limits, sort_keys=False, default_flow_style=None), encoding="utf-8")
    if faults:
        raise click.ClickException("\n".join([*faults, "If that is meant, run `make counts COUNTS=--update`."]))


if __name__ == "__main__":
    main()
