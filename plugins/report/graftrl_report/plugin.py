from __future__ import annotations

from typing import TYPE_CHECKING, Any

import graftrl

if TYPE_CHECKING:
    import typer

graftrl_api = 1


@graftrl.hookimpl
def graftrl_commands(app: typer.Typer) -> None:
    from graftrl_report import commands

    app.command()(commands.plot)
    app.command(context_settings=graftrl.cli.TAKES_SETTINGS)(commands.export)
    app.command()(commands.presets)
    graftrl.cli.extend(app, "train", commands.with_preset)
    graftrl.cli.extend(app, "train", commands.with_seeds)
    graftrl.cli.extend(app, "train", commands.with_callbacks)
    graftrl.cli.extend(app, "resume", commands.with_callbacks)
    graftrl.cli.extend(app, "eval", commands.with_video)


@graftrl.hookimpl(tryfirst=True)  # Other plugins choose by the env, which a preset may name.
def graftrl_configure(settings: dict[str, Any]) -> None:
    if "preset" in settings:
        from graftrl_report import tuned

        tuned.apply(settings)
