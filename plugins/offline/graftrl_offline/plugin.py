from __future__ import annotations

from typing import TYPE_CHECKING, Any

import graftrl

if TYPE_CHECKING:
    import typer

graftrl_api = 1


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {
        "algorithm": {"bc": "graftrl_offline:BC"},
        "learner": {"bc": "graftrl_offline:BCLearner"},
        "collector": {"minari": "graftrl_offline:MinariCollector", "table": "graftrl_offline:TableCollector"},
        "module": {"scorer": "graftrl_offline:Scorer"},
        "policy": {"table": "graftrl_offline:TablePolicy"},
    }


@graftrl.hookimpl
def graftrl_commands(app: typer.Typer) -> None:
    from graftrl_offline import commands

    app.command(context_settings=graftrl.cli.TAKES_SETTINGS)(commands.ope)
    app.command(context_settings=graftrl.cli.TAKES_SETTINGS)(commands.record)


@graftrl.hookimpl
def graftrl_configure(settings: dict[str, Any]) -> None:
    if "data" in settings or "collector.data" in settings:
        from graftrl_offline.defaults import choose_for_data

        choose_for_data(settings)


@graftrl.hookimpl
def graftrl_end(algorithm: graftrl.Algorithm) -> None:
    # Asked by name, since importing the table collector would make every run pay for Arrow.
    report = getattr(getattr(algorithm, "collector", None), "report_held_out", None)
    if report is not None and algorithm.steps_left <= 0:
        report(algorithm)
