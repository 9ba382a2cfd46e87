"""`kogc gpu-report`."""

from __future__ import annotations

import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kogc.base.errors import KogcError

if TYPE_CHECKING:
    from kogc.tools.gpu_report.plan import Plan


@click.command("gpu-report")
@click.option("-o", "--out", type=click.Path(path_type=Path), help="A new folder. [default: build/gpu-report-TIME]")
@click.option("--seconds", type=click.FloatRange(1, 86400), help="When to stop. [default: 540]")
@click.option(
    "--checkpoints",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of checkpoints to check, each with a golden.npz.",
)
@click.pass_obj
def gpu_report(plan: Plan | None, out: Path | None, seconds: float | None, checkpoints: Path | None) -> None:
    """Test and measure this machine's GPU, offline, and write a report and a hardware YAML. Exits 1 if a job fails."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    from kogc.tools.gpu_report.plan import Plan
    from kogc.tools.gpu_report.visit import Visit

    plan, out = plan or Plan(), out or Path("build", time.strftime("gpu-report-%Y%m%d-%H%M%S"))
    if checkpoints:
        plan = replace(plan, checkpoints=tuple(sorted(path for path in checkpoints.glob("[!.]*") if path.is_dir())))
    with tempfile.TemporaryDirectory(prefix="kogc-report-") as scratch:
        report = Visit(out, Path(scratch), replace(plan, seconds=seconds or plan.seconds)).run()
    click.echo(f"\nwrote {out / 'report.md'} and {report.hardware}")
    if report.failures:
        raise KogcError(f"these failed or were stopped: {'; '.join(report.failures)}")
