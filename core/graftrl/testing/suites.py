"""The functions that authors call. Each raises `CheckFailed`, or returns the names of the checks that passed."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from graftrl.gym.collector import GymCollector
from graftrl.settings import Settings, find_class, flatten, outline, resolve
from graftrl.testing import buffers, learners, modules, runs
from graftrl.testing.subject import ACTIONS, Noise, Run, for_each_kind, new_module, smaller, spaces_of
from graftrl.testing.verdict import Check, judge

__tracebackhide__ = True

PARTS = {"module": modules.CHECKS, "learner": learners.CHECKS, "buffer": buffers.CHECKS}
SOURCES = {"env", "collector.env", "data", "collector.data", "preset", "config"}
"""With any of these settings, the author has chosen where experience comes from."""

T = TypeVar("T")


def check_module(
    module: Any, *, actions: Collection[str] = ACTIONS, skip: Collection[str] = (), **settings: Any
) -> list[str]:
    """Check an `RLModule`, given as a class or by name, with its `settings`."""

    def build(given: dict[str, Any]) -> Settings:
        resolved = resolve({"collector": GymCollector, "module": module} | given, kinds=["collector", "module"])
        new_module(resolved, spaces_of(resolved), seed=0)
        return resolved

    built = _on_each_env(build, settings, actions, GymCollector)
    return judge((check for where, each in built.items() for check in _of_part("module", each, where)), skip)


def check_buffer(buffer: Any, *, skip: Collection[str] = (), **settings: Any) -> list[str]:
    """Check a `Buffer` of rollouts, given as a class or by name, with its `settings`."""
    given = {"buffer": buffer} | settings
    small = smaller(resolve(given, kinds=["buffer"]), flatten(settings))
    return judge(_of_part("buffer", resolve(small | given, kinds=["buffer"]), ""), skip)


def check_learner(
    learner: Any, algorithm: Any, *, actions: Collection[str] = ACTIONS, skip: Collection[str] = (), **settings: Any
) -> list[str]:
    """Check a `Learner` by itself, and in a run of the `algorithm` that gives it its other parts."""
    return judge(_of_algorithm(algorithm, settings | {"learner": learner}, actions, ["learner"]), skip)


def check_algorithm(
    algorithm: Any, *, actions: Collection[str] = ACTIONS, skip: Collection[str] = (), **settings: Any
) -> list[str]:
    """Check an algorithm's module, learner and buffer, and whole runs of it. `settings` are as for `make`."""
    return judge(_of_algorithm(algorithm, settings, actions, list(PARTS)), skip)


def _on_each_env(
    build: Callable[[dict[str, Any]], T], settings: dict[str, Any], actions: Collection[str], usual: type
) -> dict[str, T]:
    """What `build` gives for each env to check on, by the words that tell the envs apart.

    `usual` is the collector, unless the settings choose one. Only Gymnasium's can play `Noise`.
    """
    given = flatten(settings)
    collector = find_class("collector", given.get("collector.type", usual))
    if SOURCES & given.keys() or not issubclass(collector, GymCollector):
        return {"": build(settings)}
    built = for_each_kind(lambda kind: build({"env": Noise, "env_kwargs": {"actions": kind}} | settings), actions)
    return {f" with {kind} actions": each for kind, each in built.items()}


def _of_part(kind: str, settings: Settings, where: str) -> Iterator[Check]:
    for check in PARTS[kind]:
        if check is modules.masks and not spaces_of(settings).masked:
            continue
        yield check.__name__, settings.classes[kind].__name__ + where, functools.partial(check, settings)


def _of_algorithm(
    algorithm: Any, settings: dict[str, Any], actions: Collection[str], kinds: list[str]
) -> Iterator[Check]:
    usual = outline("algorithm", algorithm)[0].get("collector", GymCollector)
    built = _on_each_env(
        lambda given: Run.small({"algorithm": algorithm} | given, flatten(settings)), settings, actions, usual
    )
    for index, (where, run) in enumerate(built.items()):
        classes = run.settings.classes
        # Parts made for another kind of collector expect its columns, so only whole runs can try them.
        if issubclass(classes.get("collector", object), GymCollector):
            for kind in kinds:
                if kind in classes and not (kind == "buffer" and index):
                    yield from _of_part(kind, run.settings, "" if kind == "buffer" else where)
        for check in (runs.seeding, runs.saving):
            yield check.__name__, classes["algorithm"].__name__ + where, functools.partial(check, run)
    where, run = next(iter(built.items()))
    yield "capture", run.settings.classes["algorithm"].__name__ + where, functools.partial(runs.capture, run)
