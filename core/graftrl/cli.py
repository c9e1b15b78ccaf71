"""The command line. Torch is imported only inside the commands that need it."""

import copy
import datetime
import functools
import inspect
import json
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.main import get_group

import graftrl
from graftrl.errors import GraftError, printable
from graftrl.registry import registry

TAKES_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
"""The `context_settings` of a command that reads `name=value` arguments with `settings_of`."""

Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or one checkpoint.")]
Which = Annotated[str, typer.Option("--checkpoint", help="last or best.")]
Trust = Annotated[bool, typer.Option("--trust", help="Import the code that the checkpoint names.")]
Steps = Annotated[str | None, typer.Option(metavar="N", help="The budget of env steps, such as 1e6.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def settings_of(arguments: list[str], **options: Any) -> dict[str, Any]:
    """Settings from `name=value` and `--name value` arguments, and from the `options` that were given."""
    from graftrl.config_file import parse_value

    settings = {name: value for name, value in options.items() if value is not None}
    words = iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        if not equals and (not word.startswith("--") or not (value := next(words, ""))):
            raise GraftError(f"Cannot read {word!r}. Write a setting as name=value.")
        settings[name.removeprefix("--")] = parse_value(value)
    return settings


Proceed = Callable[[dict[str, Any]], None]


def extend(app: typer.Typer, name: str, wrapper: Callable[..., None]) -> None:
    """Give `train`, `resume` or `eval` more options, from a plugin's `graftrl_commands`.

    `wrapper(proceed, arguments, ...)` declares them as its further parameters. `arguments` are those for
    `graftrl.make`, `load` or `evaluate`, and `proceed(arguments)` does the command's work, as often as it is called.
    """
    if name not in ("train", "resume", "eval"):
        raise GraftError(f"Only train, resume and eval can be extended, not {name!r}.")
    info = next(info for info in app.registered_commands if info.name == name)
    command: Any = info.callback
    added = list(inspect.signature(wrapper, eval_str=True).parameters.values())[2:]

    @functools.wraps(command)
    def extended(context: typer.Context, **given: Any) -> None:
        options = {option.name: given.pop(option.name) for option in added}
        context.meta.setdefault(__name__, []).append(functools.partial(wrapper, **options))
        command(context, **given)

    signature = inspect.Signature([*inspect.signature(command).parameters.values(), *added])
    vars(extended)["__signature__"] = signature
    extended.__annotations__ = {option.name: option.annotation for option in signature.parameters.values()}
    info.callback = extended


def _wrapped(context: typer.Context, work: Proceed) -> Proceed:
    for wrapper in context.meta.get(__name__, []):
        work = functools.partial(wrapper, work)
    return work


def train(
    context: typer.Context,
    algorithm: Annotated[str | None, typer.Argument(metavar="ALGO", help="See `graftrl plugins`.")] = None,
    env: Annotated[str | None, typer.Option(help="A Gymnasium id, file.py:name or module:name.")] = None,
    steps: Steps = None,
    seed: Annotated[int | None, typer.Option(help="One is drawn if none is given.")] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder; by default a new one in runs/.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of settings.")] = None,
    quiet: Quiet = False,
) -> None:
    """Train an agent. Further arguments are settings, as name=value; `graftrl describe ALGO` lists them."""
    arguments = context.args
    if algorithm is not None and "=" in algorithm:
        arguments = [algorithm, *arguments]
        algorithm = None
    settings = settings_of(arguments, algorithm=algorithm, env=env, steps=steps, seed=seed, out=out, config=config)
    named = [str(settings[name]).rpartition(":")[2] for name in ("algorithm", "env") if name in settings]
    stamp = datetime.datetime.now().strftime("%Y%m%d-%H%M%S-%f")[:-3]
    settings.setdefault("out", Path("runs", re.sub(r"[^\w.-]+", "_", "-".join([*named, stamp]))))
    settings.setdefault("quiet", quiet)
    _wrapped(context, lambda arguments: _train(graftrl.make(**arguments)))(settings)


def resume(
    context: typer.Context,
    run: Run,
    steps: Steps = None,
    checkpoint: Which = "last",
    out: Annotated[Path | None, typer.Option(help="Go on in this new folder.")] = None,
    trust: Trust = False,
    quiet: Quiet = False,
) -> None:
    """Go on with a run from its last checkpoint. Further arguments change settings, as name=value."""
    options = settings_of(context.args, steps=steps, checkpoint=checkpoint, out=out, trust=trust, quiet=quiet)
    _wrapped(context, _resume)(options | {"path": run})


def _resume(arguments: dict[str, Any]) -> None:
    with graftrl.load(**arguments) as algorithm:
        if algorithm.folder is None:
            raise GraftError("This is not the last checkpoint of a run, so going on from it needs --out DIR.")
        if algorithm.steps >= algorithm.config.steps:
            echo(f"The run has spent its budget of {algorithm.config.steps:,} steps. --steps N gives it more.")
        _train(algorithm)


def _train(algorithm: "graftrl.Algorithm") -> None:
    assert algorithm.folder is not None
    folder = shlex.quote(str(algorithm.folder.path))
    trust = " --trust" * any(
        re.search(r"[\w.]:[A-Za-z_]", str(value)) is not None for value in algorithm.settings.dump().values()
    )
    with algorithm:
        try:
            algorithm.train()
        except (KeyboardInterrupt, SystemExit):
            echo(f"Stopped. To go on: graftrl resume {folder}{trust}", error=True)
            raise
    echo(f"Trained for {algorithm.steps:,} steps. To evaluate: graftrl eval {folder}{trust}")


def evaluate(
    context: typer.Context,
    run: Run,
    episodes: Annotated[int | None, typer.Option(min=1, help="By default the run's eval_episodes.")] = None,
    checkpoint: Which = "last",
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as in training.")] = False,
    seed: Annotated[int | None, typer.Option(min=0, help="By default the run's.")] = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Evaluate a run's policy. Further arguments change the env's settings, as name=value."""
    options = settings_of(context.args, checkpoint=checkpoint, episodes=episodes, seed=seed, trust=trust)
    options.setdefault("deterministic", not stochastic)

    def work(arguments: dict[str, Any]) -> None:
        evaluation = graftrl.evaluate(**arguments)
        echo(json.dumps(evaluation.summary()) if as_json else str(evaluation))

    _wrapped(context, work)(options | {"path": run})


def plugins(as_json: AsJson = False) -> None:
    """List the installed plugins and their parts."""
    found = registry()
    if as_json:
        echo(json.dumps({"plugins": list(map(vars, found.plugins)), "parts": list(map(vars, found.entries))}))
        return
    for kind in sorted({entry.kind for entry in found.entries}):
        echo(f"{kind}:")
        for entry in found.entries:
            if entry.kind == kind:
                echo(f"  {entry.name:<22}{entry.package}")
    echo("plugins:")
    for plugin in found.plugins:
        echo(f"  {plugin.name:<22}{plugin.package} {plugin.version}{f'  BROKEN: {plugin.error}' * bool(plugin.error)}")


def describe(name: Annotated[str, typer.Argument(help="An algorithm or another part.")]) -> None:
    """Show an algorithm's or a part's settings, with their defaults."""
    from graftrl import settings

    kinds = ["algorithm", *settings.KINDS]
    claimed = {entry.kind for entry in registry().entries if entry.is_called(name)}
    kind = next((kind for kind in kinds if kind in claimed), "algorithm")
    classes, defaults = settings.outline(kind, name)
    for kind, part in classes.items():
        echo(f"{kind}: {part.__name__}\n  {(inspect.getdoc(part) or '').partition(chr(10))[0]}\n")
        for field, info in part.Config.model_fields.items():
            unset = "(required)" if info.is_required() else "(chosen)" if info.default_factory else info.default
            value = settings.portable(defaults[kind].get(field, unset))
            shown = ",".join(map(str, value)) if isinstance(value, tuple | list) else value
            echo(f"  {field} = {'none' if value is None else shown}\n      {info.description or ''}".rstrip())
        echo("")


def echo(text: str, error: bool = False) -> None:
    """Print text that may come from a user's file or a stranger's plugin."""
    print(printable(text), file=sys.stderr if error else sys.stdout)


def _with_plugins(app: typer.Typer) -> typer.Typer:
    """Each plugin works on a copy, which is dropped if it fails: Typer would fail as a whole, or replace a command."""
    owners = dict.fromkeys((info.name for info in app.registered_commands), "graftrl")
    for plugin in registry().plugins:
        add_commands = registry().hook_of(plugin, "graftrl_commands")
        if not add_commands.get_hookimpls():
            continue
        trial, added = copy.copy(app), typer.Typer()
        trial.registered_commands = [copy.copy(info) for info in app.registered_commands]
        trial.registered_groups = list(app.registered_groups)
        try:
            add_commands(app=trial)
            get_group(trial)
            added.registered_commands = trial.registered_commands[len(app.registered_commands) :]
            added.registered_groups = trial.registered_groups[len(app.registered_groups) :]
            names = get_group(added).commands
            if taken := next((name for name in names if name in owners), None):
                raise GraftError(f"{plugin.package} adds the command {taken!r}, which {owners[taken]} has already")
        except (Exception, SystemExit) as error:
            plugin.blame(error)
        else:
            app = trial
            owners |= dict.fromkeys(names, plugin.package)
    return app


def main() -> None:
    app = typer.Typer(
        help="Train, resume and evaluate reinforcement-learning agents.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.command("train", context_settings=TAKES_SETTINGS)(train)
    app.command("resume", context_settings=TAKES_SETTINGS)(resume)
    app.command("eval", context_settings=TAKES_SETTINGS)(evaluate)
    app.command("plugins")(plugins)
    app.command("describe")(describe)
    try:
        _with_plugins(app)(prog_name="graftrl")
    except GraftError as error:
        from graftrl.references import UntrustedError

        message = str(error)
        if isinstance(error, UntrustedError):
            command = shlex.join(["graftrl", *sys.argv[1:], "--trust"])
            message = f"{message.splitlines()[0]}\nIf you trust the checkpoint: {command}"
        echo(f"graftrl: {message}", error=True)
        sys.exit(2)
