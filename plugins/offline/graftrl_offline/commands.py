"""`graftrl ope` and `graftrl record`. Heavy libraries are imported only when one runs."""

import json
from pathlib import Path
from typing import Annotated

import typer

import graftrl
import graftrl_offline
from graftrl import cli

Stochastic = Annotated[bool, typer.Option("--stochastic", help="The policy that samples, not the greedy one.")]


def ope(
    context: typer.Context,
    policy: Annotated[str, typer.Argument(metavar="RUN|uniform", help="A run that was trained on a table.")],
    data: Annotated[Path, typer.Option(help="The log: CSV, Parquet or JSON Lines.")],
    stochastic: Stochastic = False,
    checkpoint: cli.Which = "last",
    trust: cli.Trust = False,
    as_json: cli.AsJson = False,
) -> None:
    """Estimate a policy's value from a log. Further arguments name columns, as name=value, over the run's own."""
    options = cli.settings_of(context.args, checkpoint=checkpoint, trust=trust, deterministic=not stochastic)
    report = graftrl_offline.ope(policy, data, **options)
    cli.echo(json.dumps(report.summary()) if as_json else str(report))


def record(
    context: typer.Context,
    policy: Annotated[str, typer.Argument(metavar="RUN", help="A run, or a function as file.py:name.")],
    out: Annotated[Path, typer.Option(help="The dataset's new folder.")],
    episodes: Annotated[int, typer.Option(min=1)] = 100,
    stochastic: Stochastic = False,
    seed: Annotated[int | None, typer.Option(min=0, help="By default the run's.")] = None,
    checkpoint: Annotated[str | None, typer.Option(help="last or best.")] = None,
    trust: cli.Trust = False,
) -> None:
    """Write a policy's episodes as a Minari dataset. Further arguments change the env's settings, as name=value."""
    options = cli.settings_of(context.args, episodes=episodes, seed=seed, checkpoint=checkpoint, trust=trust or None)
    options.setdefault("deterministic", not stochastic)
    player = graftrl.references.resolve(policy) if ":" in policy and not Path(policy).exists() else policy
    played = graftrl_offline.record(player, out, **options)
    cli.echo(f"{played}\nWrote {sum(played.lengths):,} steps to {out}")
