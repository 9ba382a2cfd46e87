"""Tests and measures this machine's GPU, offline, and writes a report and a hardware YAML. Exits 1 if a job fails."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click

from gpu_report.plan import Plan
from gpu_report.visit import Visit
from kogc.base.errors import KogcError

# Jobs inherit these, and a missing dependency shows at once, which is how the Makefile judges a Python.
for module in (
    "kogc.checkpoint.stored",
    "kogc.frontend.elaborate",
    "kogc.compiler.pipeline",
    "kogc.reference.interpreter",
):
    importlib.import_module(module)


@click.command(help=__doc__)
@click.option("-o", "--out", type=click.Path(path_type=Path), help="A new folder. [default: build/gpu-report-TIME]")
@click.option("--seconds", type=click.FloatRange(1, 86400), help=f"When to stop. [default: {Plan.seconds}]")
@click.pass_obj
def main(plan: Plan | None, out: Path | None, seconds: float | None) -> None:
    plan, out = plan or Plan(), out or Path("build", time.strftime("gpu-report-%Y%m%d-%H%M%S"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that the jobs are stopped too
        signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="kogc-report-") as scratch:
            report = Visit(out, Path(scratch), replace(plan, seconds=seconds or plan.seconds)).run()
    except KogcError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"\nwrote {out / 'report.md'} and {report.hardware}")
    if report.failures:
        raise click.ClickException(f"these failed or were stopped: {'; '.join(report.failures)}")


if __name__ == "__main__":
    main()
