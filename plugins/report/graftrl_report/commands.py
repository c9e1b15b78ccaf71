"""The commands, and the options that this plugin adds to the core's. Heavy libraries are imported inside them."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import graftrl
import graftrl_report
from graftrl import GraftError, cli
from graftrl_report import tuned


def plot(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders that hold runs.")],
    out: Annotated[Path, typer.Option(help="A .png or .svg file.")] = Path("curves.png"),
    metric: Annotated[str, typer.Option(help="Any number in metrics.jsonl.")] = "episode_return",
    x: Annotated[str, typer.Option("--x", help="steps, seconds or episodes.")] = "steps",
) -> None:
    """Draw learning curves. Runs that differ only in their seed become a mean and a band."""
    graftrl_report.plot(runs, out, metric=metric, x=x)
    cli.echo(f"Wrote {out}")


def export(
    context: typer.Context,
    run: cli.Run,
    out: Annotated[Path, typer.Option(help="The .onnx file.")] = Path("policy.onnx"),
    checkpoint: cli.Which = "last",
    policy: Annotated[str | None, typer.Option(help="Which policy, if the run has several.")] = None,
    trust: cli.Trust = False,
) -> None:
    """Write a run's policy as ONNX: from the env's observations to the env's actions."""
    options = cli.settings_of(context.args, checkpoint=checkpoint, policy=policy, trust=trust)
    cli.echo(f"Wrote {out}\n{graftrl_report.export(run, out, **options)}")


def presets(name: Annotated[str | None, typer.Argument(help="Print this preset, as a config file.")] = None) -> None:
    """List the tuned settings that `train --preset NAME` takes."""
    if name is not None:
        cli.echo(tuned.path(name).read_text("utf-8").rstrip())
        return
    for known in tuned.names():
        settings = graftrl.config_file.read(tuned.path(known))
        cli.echo(f"{known:<24}{settings['env']:<20}{settings['steps']:>10,} steps")


def with_preset(
    proceed: cli.Proceed,
    arguments: dict[str, Any],
    preset: Annotated[str | None, typer.Option(metavar="NAME", help="Tuned settings; see `graftrl presets`.")] = None,
) -> None:
    proceed(arguments if preset is None else {"preset": preset} | arguments)


def with_seeds(
    proceed: cli.Proceed,
    arguments: dict[str, Any],
    seeds: Annotated[str | None, typer.Option(metavar="0,1,2", help="A run for each, in OUT/seed-N.")] = None,
) -> None:
    if seeds is None:
        return proceed(arguments)
    words = [word.strip() for word in seeds.strip("[]").split(",")]
    if not all(word.isdecimal() and len(word) < 19 for word in words):
        raise GraftError(f"Cannot read --seeds {seeds!r}. Write whole numbers with commas between, as in 0,1,2.")
    if "seed" in arguments:
        raise GraftError("Give --seed or --seeds, not both.")
    parent = Path(arguments["out"]).expanduser()
    folders = {int(word): parent / f"seed-{int(word)}" for word in words}
    if len(folders) < len(words):
        raise GraftError(f"--seeds {seeds} has a seed twice, and one seed gives one run.")
    if (parent / "checkpoints").exists():
        raise GraftError(f"{parent} holds a run already. Choose another folder.")
    for folder in folders.values():  # Better now than after the seeds before it have trained.
        if folder.exists():
            raise GraftError(
                f"{folder} already exists, and is never overwritten. Choose other seeds or another folder."
            )
    for seed, folder in folders.items():
        proceed(arguments | {"seed": seed, "out": folder})
    cli.echo(f"To compare the seeds: graftrl plot {shlex.quote(str(parent))}")


def with_callbacks(
    proceed: cli.Proceed,
    arguments: dict[str, Any],
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Log to DIR/tensorboard.")] = False,
    stop_at: Annotated[float | None, typer.Option(metavar="RETURN", help="Stop at this mean return.")] = None,
    stop_after: Annotated[float | None, typer.Option(metavar="SECONDS", help="Stop after this long.")] = None,
    patience: Annotated[
        float | None, typer.Option(metavar="STEPS", help="Stop after so long without a new best.")
    ] = None,
) -> None:
    added: list[Any] = [graftrl_report.TensorBoard()] if tensorboard else []
    rules = [(graftrl_report.StopAtReturn, stop_at), (graftrl_report.StopAfter, stop_after)]
    added += [rule(limit) for rule, limit in [*rules, (graftrl_report.StopOnPlateau, patience)] if limit is not None]
    proceed(arguments | {"callbacks": [*arguments.get("callbacks", ()), *added]} if added else arguments)


def with_video(
    proceed: cli.Proceed,
    arguments: dict[str, Any],
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Film an episode, as .mp4 or .gif.")] = None,
) -> None:
    if video is None:
        return proceed(arguments)
    from graftrl_report.video import filming

    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or pygame looks for a display, and prints errors.
    with filming(video, arguments) as changed:
        proceed(changed)
