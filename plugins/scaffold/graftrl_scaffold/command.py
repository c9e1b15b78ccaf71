"""The command line of `new-plugin`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from graftrl import cli


def new_plugin(
    name: Annotated[str, typer.Argument(help="The new algorithm's name, such as my-ppo.")],
    source: Annotated[str | None, typer.Option("--from", metavar="ALGO", help="Start from a copy of this.")] = None,
    out: Annotated[Path | None, typer.Option(help="The new folder; by default NAME.")] = None,
) -> None:
    """Write a package with an algorithm, its entry point and its tests."""
    from graftrl_scaffold.package import write_package

    folder = write_package(name, source, out)
    place = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    cli.echo(f"Wrote {folder}. To install and test it:\n  pip install --editable {place} pytest\n  pytest {place}")
