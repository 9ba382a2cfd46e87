"""`kogc doctor`."""

from __future__ import annotations

import dataclasses
import json

import click


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def doctor(as_json: bool) -> None:
    """List this machine's toolchains and devices, and test its GPU. Exits 1 if a test fails."""
    from kogc.tools.doctor import Finding, examine

    findings: list[Finding] = []
    for finding in examine():
        if not as_json:
            if not findings or findings[-1].section != finding.section:
                click.echo(finding.section)
            click.echo(f"  {finding.status:<8} {finding.name}: {finding.detail}")
        findings.append(finding)

    tests = {finding.status for finding in findings if finding.section == "tests"}
    passed, tested = "failed" not in tests, bool(tests - {"skipped"})
    if as_json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        click.echo(json.dumps({"passed": passed, "gpu_tested": tested, "findings": listed}))
    elif not tested:
        click.echo("There is no GPU that kogc can use, so none was tested. Use --target cpu, or --emulate.")
    else:
        click.echo("The GPU passed." if passed else "The GPU FAILED: do not trust kogc's results on it.")
    if not passed:
        raise SystemExit(1)
