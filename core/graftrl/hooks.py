"""The hooks that a plugin may implement. A plugin is a module in the entry-point group `graftrl`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from pathlib import Path

    import typer

    from graftrl.algorithm import Algorithm

API_VERSION = 1
"""A plugin that sets `graftrl_api` to another number is listed as incompatible and left out."""

hookimpl = pluggy.HookimplMarker("graftrl")
hookspec = pluggy.HookspecMarker("graftrl")


@hookspec
def graftrl_parts() -> dict[str, dict[str, str]]:  # type: ignore[empty-body]
    """Register parts, as `{kind: {name: "module:Class"}}`. Each is imported when first used."""


@hookspec
def graftrl_commands(app: typer.Typer) -> None:
    """Add commands to the command line."""


@hookspec
def graftrl_configure(settings: dict[str, Any]) -> None:
    """Change a new run's settings in place before they are checked, as by choosing a collector for an env."""


@hookspec
def graftrl_start(algorithm: Algorithm) -> None:
    """`train` begins."""


@hookspec
def graftrl_iteration(algorithm: Algorithm, metrics: dict[str, Any]) -> None:
    """An iteration has ended. `algorithm.stop()` ends the run here."""


@hookspec
def graftrl_checkpoint(algorithm: Algorithm, path: Path) -> None:
    """A checkpoint has been written."""


@hookspec
def graftrl_end(algorithm: Algorithm) -> None:
    """`train` ends, for whatever reason."""
