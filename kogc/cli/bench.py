"""`kogc bench`."""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kogc.base.errors import KogcError
from kogc.cli.common import draft_options, engine_options, inputs_of, parallel_option, start_engine, working

if TYPE_CHECKING:
    from kogc.abi.manifest import Manifest
    from kogc.tools.bandwidth import BandwidthProbe


@click.command()
@engine_options
@draft_options("off")
@parallel_option
@click.option("--tokens", type=click.IntRange(1), default=64, show_default=True, help="Tokens to time in each run.")
@click.option("--prompt-tokens", type=click.IntRange(1), default=1, show_default=True, help="Context before them.")
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True, help="The median is reported.")
@click.option(
    "--trace",
    "trace_file",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Time a traced kernel, and write its last tokens' phases for ui.perfetto.dev.",
)
def bench(
    model: str,
    checkpoint: str | None,
    context: int | None,
    as_json: bool,
    tokens: int,
    prompt_tokens: int,
    runs: int,
    trace_file: Path | None,
    **options: Any,
) -> None:
    """Measure MODEL's decoding speed, and the share of memory bandwidth that it reaches."""
    from kogc.base.output import check_output
    from kogc.compiler.model import resolve
    from kogc.tools.bench import cache_bytes_per_token, decode_rates, prompt_speed
    from kogc.tools.trace import TRACE_START, read_trace

    if options["target"] == "reference":
        raise KogcError("the reference is for checking, not for speed; pick a target with a kernel, such as cpu")
    if trace_file and (options["draft"] != "off" or (options["parallel"] or 1) > 1):
        raise click.UsageError("--trace follows plain decoding, so it cannot go with --draft or --parallel")
    options["parallel"] = 1 if options["parallel"] is None else options["parallel"]
    resolved = resolve(model, checkpoint, context)
    if trace_file:
        check_output(trace_file, inputs_of(resolved, options["target"]), TRACE_START)
    engine, manifest = start_engine(resolved, traced=bool(trace_file), **options)
    assert manifest is not None
    with engine, working("measuring"):
        probe = _probe(manifest, options["prebuilt"])
        reading = [prompt_speed(engine, prompt_tokens, 1 + run) for run in range(runs * (prompt_tokens > 1))]
        # In turn, so that a busy neighbour slows both alike.
        pairs = [(*decode_rates(engine, prompt_tokens, tokens), probe.measure() if probe else 0) for _ in range(runs)]
        trace = read_trace(engine, prompt_tokens, tokens, options["emulate"]) if trace_file else None
        shown = trace.write(trace_file) if trace and trace_file else None
    speed, per_step, bandwidth = map(statistics.median, zip(*pairs, strict=True))

    cache = cache_bytes_per_token(manifest, prompt_tokens, tokens)
    per_token = round(manifest.weight_bytes_per_token / per_step / engine.parallel) + cache
    method = "emulated" if options["emulate"] else "measured"
    result = {
        "target": engine.target,
        "tp": manifest.tp,
        "blocks": manifest.target.blocks,
        "method": method,
        "traced": bool(trace),
        "parallel": engine.parallel,
        "tokens_per_s": speed,
        "tokens_per_step": per_step,
        "prompt_tokens_per_s": statistics.median(reading) if reading else None,
        "bytes_per_token": per_token,
        "weight_bytes_per_token": manifest.weight_bytes_per_token,
        "cache_bytes_per_token": cache,
        "bandwidth_bytes_per_s": bandwidth or None,
        "bandwidth_share": speed * per_token / bandwidth if bandwidth else None,
    }
    if trace and shown:
        result["trace"] = {"file": str(trace_file), **shown._asdict(), "kinds": trace.kinds()}
    if as_json:
        click.echo(json.dumps(result))
        return
    click.echo(
        f"{speed:,.1f} tokens/s, {method} on {engine.target} with {manifest.target.grid} "
        f"(median of {runs} runs of {tokens} tokens{', with tracing on' if trace else ''})"
    )
    click.echo(
        f"{per_token / 1e6:,.1f} MB a token ({cache / 1e6:,.1f} MB of it cache): {speed * per_token / 1e9:,.1f} GB/s"
    )
    if options["draft"] != "off" or engine.parallel > 1:
        together = f"; the speed is that of {engine.parallel} requests together" * (engine.parallel > 1)
        click.echo(f"{per_step:.2f} tokens a step in each request{together}")
    if reading:
        click.echo(f"a prompt of {prompt_tokens:,} tokens is read at {result['prompt_tokens_per_s']:,.1f} tokens/s")
    if options["emulate"]:
        click.echo("this is the emulator's speed, which says nothing of the GPU's")
    if bandwidth:
        click.echo(f"{result['bandwidth_share']:.0%} of the measured read bandwidth, {bandwidth / 1e9:,.1f} GB/s")
    if trace and shown:
        last = f"the last {shown.tokens} tokens" if shown.tokens > 1 else "the last token"
        some = f", from {shown.blocks} blocks of each rank" if shown.blocks < manifest.target.blocks else ""
        click.echo(f"\n{trace.summary()}\n")
        click.echo(f"wrote {trace_file}, for ui.perfetto.dev: {shown.slices:,} slices of {last}{some}")


def _probe(manifest: Manifest, prebuilt: bool) -> BandwidthProbe | None:
    from kogc.tools.bandwidth import BandwidthProbe

    if manifest.target.vendor != "cpu":
        return None
    cause = "its probe must be compiled, and --prebuilt compiles nothing"
    try:
        if not prebuilt:
            return BandwidthProbe(manifest.target.blocks * manifest.tp)
    except KogcError as error:
        cause = str(error)
    click.echo(f"bandwidth is not measured: {cause}", err=True)
    return None
