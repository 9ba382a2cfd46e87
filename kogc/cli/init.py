"""`kogc init`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from kogc.base.errors import printable
from kogc.cli.common import working


@click.command()
@click.argument("model")
@click.option("--from", "family", metavar="FAMILY", help="The shipped family to extend. [default: the nearest]")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="A new file. [default: stdout]")
def init(model: str, family: str | None, output: Path | None) -> None:
    """Write a spec to start a port from, listing what the nearest family does not account for.

    MODEL is a checkpoint folder, a config.json or a Hugging Face id. Only the weights' headers are read.
    """
    from kogc.base.output import refusal, write_files
    from kogc.tools.starter.match import nearest
    from kogc.tools.starter.survey import survey
    from kogc.tools.starter.text import starting_spec

    def check_new() -> None:
        if output and os.path.lexists(output):
            raise refusal(output, "exists")

    check_new()
    with working("comparing it with each family"):
        found = survey(model)
        match = nearest(found, family)
        text = starting_spec(found, match, output.parent if output else Path())
    if output:
        check_new()
        write_files({output: text.encode()})
        click.echo(f"wrote {printable(str(output))}, which extends {match.family}")
    else:
        click.echo(text, nl=False)
    if found.config.values.get("model_type") in match.spec.model_types:
        click.echo(f"the shipped `{match.family}` is this model's family, so it may need no spec of its own", err=True)
