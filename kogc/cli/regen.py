"""`kogc regen`."""

from __future__ import annotations

from pathlib import Path

import click

from kogc.base.errors import KogcError
from kogc.cli.common import working


@click.command()
@click.argument("folder", metavar="[DIR]", default="generated", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--check", is_flag=True, help="Write nothing; show a diff and exit 1 if a kernel is out of date or unlisted."
)
def regen(folder: Path, check: bool) -> None:
    """Rewrite the kernels that DIR/kernels.yaml lists (by default, in generated/)."""
    from kogc.base.output import refuse_link
    from kogc.compiler.folder import write_contents
    from kogc.tools.regen import LIST, differences, leftovers, read_list

    stale, listed = [], read_list(folder)
    for kernel in listed:
        with working(f"generating {kernel.folder.name}"):
            contents = kernel.contents()
        if not (found := list(differences(kernel.folder, contents))):
            click.echo(f"{kernel.folder} is up to date")
        elif check:
            click.echo("\n".join(found))
            stale.append(kernel.folder.name)
        else:
            refuse_link(kernel.folder)
            write_contents(kernel.folder, contents)
            click.echo(f"wrote {kernel.folder}")
    faults = [f"out of date: {', '.join(stale)}; run `kogc regen {folder}`"] if stale else []
    faults += [f"{path} belongs to no entry of {LIST}; delete it, or list it" for path in leftovers(folder, listed)]
    if faults and check:
        raise KogcError("\n  ".join(faults))
    for fault in faults:
        click.echo(fault, err=True)
