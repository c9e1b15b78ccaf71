"""The functions that users call: start a run, or open a saved one."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graftrl import config_file, hardware, references, run_folder
from graftrl.algorithm import Algorithm, load_part
from graftrl.assembly import assembly_of
from graftrl.checkpoint import Checkpoint
from graftrl.collector import Evaluation
from graftrl.errors import GraftError, notify
from graftrl.module import RLModule
from graftrl.part import Context
from graftrl.registry import registry
from graftrl.run_folder import RunFolder, open_checkpoint
from graftrl.settings import Settings, find_class, flatten, resolve
from graftrl.spaces import Spaces

_SCORED_ON = ("collector.env", "collector.eval_env", "collector.wrappers")


def make(
    algorithm: str | type[Algorithm] | None = None,
    env: Any = None,
    *,
    out: str | Path | None = None,
    config: str | Path | None = None,
    callbacks: Sequence[Any] = (),
    quiet: bool = False,
    **settings: Any,
) -> Algorithm:
    """A new run, ready to `train`.

    `settings` are the algorithm's and its parts', over those in the TOML file `config`; `module`, `learner`,
    `buffer` and `collector` choose the parts. With `out`, the run keeps a folder there. A callback is a
    function of `(algorithm, metrics)`, or an object with methods named as the event hooks are.
    """
    given = {} if config is None else flatten(config_file.read(_path(config)))
    named = {name: value for name, value in (("algorithm", algorithm), ("env", env)) if value is not None}
    filed = given.get("algorithm") if "learner.type" in given else None
    if filed and algorithm and find_class("algorithm", filed) is not find_class("algorithm", algorithm):
        raise GraftError(f"{config} sets up the algorithm {filed!r} and its parts, so it cannot serve another.")
    for name, value in flatten(named | settings).items():
        given.pop(name, None)  # Of two names for one setting, the later wins.
        if value is not None or name != "seed":
            given[name] = str(value) if isinstance(value, torch.device) else value
    registry().manager.hook.graftrl_configure(settings=given)
    resolved = resolve(given)
    folder = _new_folder(out)
    with _closed_on_error(resolved, callbacks, quiet) as made:
        made.journal.folder = folder
        if "steps" not in given and (steps := made.budget()) is not None:
            made.set_budget(steps)
        if made.config.init_from is not None:
            _start_from(open_checkpoint(_path(made.config.init_from)), made)
        made.initialize()
    return made


def load(
    path: str | Path,
    checkpoint: str = "last",
    *,
    trust: bool = False,
    out: str | Path | None = None,
    callbacks: Sequence[Any] = (),
    quiet: bool = False,
    **settings: Any,
) -> Algorithm:
    """A saved run, ready to go on where it stopped, with any `settings` changed.

    Code that no plugin registers must be given again, as to `make`, or be allowed with `trust=True`.
    From a run's last checkpoint, training goes on in its folder; from any other, only in `out`.
    """
    saved = open_checkpoint(_path(path), checkpoint)
    before = saved["settings"]
    with _trusted(trust, settings, "load", path):
        resolved = resolve(settings, before)
        if (address := resolved.dump().get("address")) and not trust and address not in _texts(settings):
            raise references.UntrustedError(
                f"The checkpoint names address={address!r}, and a cluster can run code here."
            )
    changed = {name: now for name, now in resolved.dump().items() if now != before.get(name, now)}
    if at_start := changed.keys() & {"seed", "init_from"}:
        raise GraftError(f"The setting {at_start.pop()!r} would have no effect: the run has already begun.")
    run, folder = saved.path.parent.parent, _new_folder(out)
    in_run = run_folder.checkpoints(run)
    if folder is None and in_run[-1:] == [saved.path]:
        folder = RunFolder(run, last=saved.path.name)
    with _closed_on_error(resolved, callbacks, quiet) as made:
        if made.assembly is not None:
            made.assembly.check_changes(before)
        Spaces.parse(saved["spaces"]).check_same(made.module.spaces)
        made.load_state_dict(saved)
        if before.get("workers") and not made.config.workers:
            if not made.collector.was_cut:
                notify("the episodes in progress were the workers', so new ones start.")
            made.buffer.cut()
        # A score is no mark to beat once its checkpoint is elsewhere, or it was earned on another env.
        if folder is None or folder.last is None or any(name.startswith(_SCORED_ON) for name in changed):
            made.journal.forget_best()
        made.journal.folder = folder
        made.journal.changed |= changed
        if saved.path in in_run:
            made.journal.history.restore(run / run_folder.METRICS, made.version)
    return made


def load_policy(
    path: str | Path, checkpoint: str = "last", *, policy: str | None = None, trust: bool = False, **settings: Any
) -> Any:
    """A saved run's `Policy`, or of several the one named `policy`. It needs neither the env nor the learner."""
    saved = open_checkpoint(_path(path), checkpoint)
    context = Context(device=hardware.device(settings.pop("device", "cpu")))
    with _trusted(trust, settings, "load_policy", path), context.stream("weights"):
        module, state = assembly_of(Spaces.parse(saved["spaces"])).reopen(saved, settings, context, policy)
    _restore(module, state, saved)
    return registry().find("policy", module.spaces.policy).load()(module)


def evaluate(
    path: str | Path,
    checkpoint: str = "last",
    *,
    episodes: int | None = None,
    deterministic: bool = True,
    seed: int | None = None,
    trust: bool = False,
    **settings: Any,
) -> Evaluation:
    """Evaluate a saved run, as `Algorithm.evaluate` would have. It needs no learner."""
    saved = open_checkpoint(_path(path), checkpoint)
    before = saved["settings"]
    episodes = before["eval_episodes"] if episodes is None else episodes
    device = hardware.device(settings.pop("device", "cpu"))
    context = Context(
        before.get("gamma", Context.gamma), device, np.random.SeedSequence(before["seed"] if seed is None else seed)
    )
    if "env" in settings:
        before.pop("collector.eval_env", None)  # The env that is asked for is the one to evaluate on.
    with _trusted(trust, settings, "evaluate", path):
        resolved = resolve(settings, before, kinds=["collector", "module"])
    spaces = Spaces.parse(saved["spaces"])
    with context.stream("weights"):
        assembly = assembly_of(spaces)(resolved, spaces, context)
        assembly.check_changes(before)
        module = assembly.module()
    _restore(module, saved["module"], saved)
    with contextlib.closing(resolved.build("collector", context)) as collector:  # noqa: SIM117
        with hardware.threads(hardware.best_threads(module)):
            evaluation: Evaluation = collector.evaluate(module, episodes, deterministic)
    return evaluation


def _path(path: str | Path) -> Path:
    return Path(str(path)).expanduser().resolve()


def _new_folder(out: str | Path | None) -> RunFolder | None:
    if out is None:
        return None
    folder = RunFolder(_path(out))
    folder.check_ours()
    return folder


def _start_from(saved: Checkpoint, made: Algorithm) -> None:
    load_part("module", made.module, saved["module"])
    before, now = saved["settings"], made.settings.dump()
    differing = [name for name in now if name.startswith("module.") and now[name] != before.get(name, now[name])]
    if Spaces.parse(saved["spaces"]).action != made.module.spaces.action:
        differing.append("action space")
    if differing:
        notify(f"init_from: these weights were trained with another {', '.join(differing)}, so they may act otherwise.")


def _restore(module: RLModule, state: Any, saved: Checkpoint) -> None:
    load_part("module", module, state)
    module.advance(saved["run"]["steps"], saved["settings"]["steps"])


@contextlib.contextmanager
def _closed_on_error(resolved: Settings, callbacks: Sequence[Any], quiet: bool) -> Iterator[Algorithm]:
    with contextlib.ExitStack() as stack:
        yield stack.enter_context(resolved.classes["algorithm"](resolved, callbacks, quiet))
        stack.pop_all()


@contextlib.contextmanager
def _trusted(trust: bool, given: dict[str, Any], function: str, path: str | Path) -> Iterator[None]:
    """Allow what the caller has written, and what the checkpoint names only under `trust`."""
    try:
        with references.only(None if trust else _texts(given)):
            yield
    except references.UntrustedError as error:
        call = f"graftrl.{function}({str(path)!r}, trust=True)"
        raise references.UntrustedError(f"{error}\nGive it again or, if you trust the checkpoint: {call}") from None


def _texts(value: Any) -> set[str]:
    if isinstance(value, dict | list | tuple):
        return set().union(*map(_texts, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str):
        return set()
    # A reference may follow a prefix, as in `pettingzoo:file.py:name`, or be one of a list.
    return {value, value.partition(":")[2], *(item.strip() for item in value.strip("[]()").split(","))}
