"""`kogc check`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from kogc.base.errors import KogcError
from kogc.cli.common import engine_options, start_engine, working

if TYPE_CHECKING:
    from kogc.abi.manifest import Manifest
    from kogc.compiler.model import Model
    from kogc.ir.arrays import Array
    from kogc.tools.check import Verdict
    from kogc.tools.check.cost import Cost
    from kogc.tools.check.finding import Finding
    from kogc.tools.check.reach import Unreached


class _Report(NamedTuple):
    target: str
    against: str
    verdict: Verdict
    fault: Finding | None = None
    note: str | None = None
    cost: Cost | None = None


@click.command()
@engine_options
@click.option(
    "--against",
    type=click.Choice(["reference", "transformers"]),
    help="With `transformers`, compare the spec itself with the original model, and run no kernel.",
)
@click.option(
    "--golden", type=click.Path(path_type=Path), metavar="FILE.npz", help="Saved `tokens` and `logits` to compare with."
)
@click.option(
    "--tokens",
    type=click.IntRange(1),
    default=80,
    show_default=True,
    help="Random tokens to compare on, without --golden.",
)
def check(
    model: str,
    checkpoint: str | None,
    context: int | None,
    as_json: bool,
    against: str | None,
    golden: Path | None,
    tokens: int,
    **options: Any,
) -> None:
    """Compare MODEL's kernel with the reference interpreter, and find where they part. Exits 1 on a mismatch."""
    from kogc.compiler.model import resolve, with_quantize
    from kogc.tools.check.reach import unreached

    if against and golden:
        raise click.UsageError("give --against or --golden, not both")
    if against == "transformers":
        given = [name for name, value in options.items() if value not in (None, False, "auto", "reference")]
        if given:
            raise click.UsageError(f"--against transformers runs no kernel, so it takes no --{given[0]}")
        report = _check_spec(resolved := resolve(model, checkpoint, context), tokens)
    elif options["target"] == "reference" and (options["quantize"] or not golden):
        raise KogcError("the reference has no kernel to check; pass --golden FILE.npz, or --against transformers")
    else:
        resolved = with_quantize(resolve(model, checkpoint, context), options["quantize"])
        report = _check_engine(resolved, None if resolved.quantize else golden, tokens, options)
        if resolved.quantize:
            report = report._replace(cost=_cost(resolved, golden, tokens, options))

    target, other, verdict, fault, note, cost = report
    untried = unreached(resolved, verdict.positions) if verdict.passed else []
    if as_json:
        found: dict[str, Any] = {"fault": fault and dataclasses.asdict(fault), "note": note}
        found["unreached"] = [dataclasses.asdict(each) for each in untried]
        found |= cost._asdict() if cost else {}
        click.echo(json.dumps({"target": target, "against": other, **dataclasses.asdict(verdict), **found}))
    else:
        outcome = "MISMATCH" if not verdict.passed else "ok as far as it went" if untried else "ok"
        click.echo(
            f"{outcome}: {target} against {other}, "
            f"{verdict.positions} positions: error {verdict.error_p90:.2g} at the 90th percentile "
            f"(tolerance {verdict.tolerance:g}), {verdict.error_max:.2g} at worst (position {verdict.worst_position})"
        )
        for line in filter(None, (note, fault)):
            click.echo(line)
        if cost:
            click.echo(
                f"--quantize {resolved.quantize} costs a mean KL divergence of {cost.kl_divergence:.3g} nats, with a "
                f"top-1 agreement of {cost.top1_agreement:.1%}, against {golden or 'the weights as stored, in fp32'}"
            )
        if untried:
            click.echo(_left_untried(untried, resolved.graph.context, bool(golden)))
    if not verdict.passed:
        raise SystemExit(1)


def _left_untried(untried: list[Unreached], context: int, golden: bool) -> str:
    needed = untried[-1].tokens
    remedy = f"save logits for {needed:,} tokens" if golden else f"pass --tokens {needed}"
    remedy += f", with --context {needed}" * (needed > context)
    return "\n".join(["not reached:", *(f"  {each}" for each in untried), f"to reach it all, {remedy}"])


def _check_spec(model: Model, tokens: int) -> _Report:
    from kogc.tools.check import sample_tokens, transformers
    from kogc.tools.check.original import compare_with

    if model.random or not model.repository:
        raise KogcError("--against transformers needs the model's weights; pass --checkpoint with a folder or a hub id")
    if model.config.is_gguf:
        raise KogcError("--against transformers takes no GGUF file; check the original model's folder or hub id")
    graph = model.graph
    model.open_weights().check(graph.weights, graph.ignored)
    ids = sample_tokens(min(tokens, graph.context), graph.logits.size)
    with working("running transformers"):
        trace = transformers.trace(model.repository.weights(), ids)
    with working("running the reference"):
        verdict, fault = compare_with(model, ids, trace)
    note = "the logits are within the tolerance, but one value differs by more than rounding explains"
    return _Report("reference", trace.name, verdict, fault, note if fault and verdict.passed else None)


def _check_engine(model: Model, golden: Path | None, tokens: int, options: dict[str, Any]) -> _Report:
    from kogc.tools.check import TOLERANCES, compare, read_golden, sample_tokens
    from kogc.tools.check.kernel import logits_after_chunks, logits_of

    ids, saved = read_golden(golden) if golden else ([], None)
    engine, manifest = start_engine(model, **options)
    with engine, working("running the kernel"):
        ids = ids if golden else sample_tokens(min(tokens, engine.context), engine.vocab)
        found, half = logits_of(engine, ids), len(ids) // 2
        is_wide = manifest and manifest.step_tokens > 1
        others = {
            "steps of several tokens are not; `step_tokens: 1` in a hardware YAML avoids them": (
                logits_of(engine, ids, half, together=True) if is_wide else None
            ),
            "a prompt's chunks are not; `--prompts exact` avoids them": logits_after_chunks(engine, ids, half),
        }
    tolerance = TOLERANCES["reference" if manifest is None else "cpu" if manifest.target.vendor == "cpu" else "gpu"]
    expected = _reference_logits(model, ids) if saved is None else saved
    report = _Report(engine.target, str(golden or "the reference"), compare(found, expected, tolerance))
    for cause, other in others.items():
        if report.verdict.passed and other is not None and not (off := compare(other, found[half:], tolerance)).passed:
            off = dataclasses.replace(off, worst_position=half + off.worst_position)
            return _Report(engine.target, "its own decoding steps", off, note=f"decoding is right, but {cause}")
    if report.verdict.passed:
        return report

    advice = "`--against transformers` finds where the spec leaves the original model"
    if manifest is None:
        return report._replace(note=advice)
    if golden and compare(found, expected := _reference_logits(model, ids), tolerance).passed:
        return report._replace(note=f"the kernel agrees with the reference; {advice}")
    fault, note = _locate(model, manifest, options, ids, found, expected, tolerance)
    return report._replace(fault=fault, note=note)


def _cost(model: Model, golden: Path | None, tokens: int, options: dict[str, Any]) -> Cost:
    from kogc.tools.check import compare, read_golden
    from kogc.tools.check.cost import cost_of, own_text

    ids, exact = read_golden(golden) if golden else ([], None)
    with start_engine(model, **options)[0] as engine, working("measuring what quantising costs"):
        found = engine.logits(ids := ids or own_text(engine, min(tokens, engine.context)))
    exact = _reference_logits(dataclasses.replace(model, quantize=None), ids) if exact is None else exact
    compare(found, exact, 0)  # for its message, if their shapes differ
    return cost_of(found, exact)


def _reference_logits(model: Model, ids: list[int]) -> Array:
    with start_engine(model, target="reference")[0] as reference, working("running the reference"):
        return reference.logits(ids)


def _locate(
    model: Model,
    manifest: Manifest,
    options: dict[str, Any],
    ids: list[int],
    found: Array,
    expected: Array,
    tolerance: float,
) -> tuple[Finding | None, str | None]:
    """The kernel is loaded a second time, so that it and the reference never hold the weights at once."""
    from kogc.tools.check.kernel import locate, record, schedule_behind

    if not (schedule := schedule_behind(model, manifest)):
        return None, "the fault cannot be localised, since this kogc writes another kernel; compile the folder again"
    with start_engine(model, **options)[0] as engine, working("running the kernel again"):
        steps = record(engine, ids, found, expected, tolerance)
    with working("looking for the fault"):
        fault = locate(model, schedule, steps)
    if any(step.logits.tobytes() != found[len(step.ids) - 1].tobytes() for step in steps):
        return fault, "a second run gave other logits, so the kernel has a race or reads what an earlier one left"
    places = ", ".join(str(len(step.ids) - 1) for step in steps)
    drift = f"no one value is off at the positions tried ({places}): rounding has added up, or tipped a close choice"
    return fault, None if fault else drift
