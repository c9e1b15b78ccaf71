from __future__ import annotations

from typing import TYPE_CHECKING

import graftrl

if TYPE_CHECKING:
    import typer

graftrl_api = 1


@graftrl.hookimpl
def graftrl_commands(app: typer.Typer) -> None:
    from graftrl_scaffold.command import new_plugin

    app.command()(new_plugin)
