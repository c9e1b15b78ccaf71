"""From a name or a function to a PettingZoo env."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Annotated, Any

from pydantic import BeforeValidator

import graftrl
from graftrl import GraftError
from graftrl_multiagent.game import Game, ParallelGame, TurnGame
from graftrl_multiagent.plugin import PREFIX

REGISTRARS = {"mpe": "mpe2", "graftrl": "graftrl_multiagent.cartpoles"}
"""The module whose import registers each namespace of ids that PettingZoo itself lacks."""


def library(name: str = "pettingzoo") -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise GraftError(f"This env needs a package that is not installed: pip install {error.name}") from None


def _env(written: Any) -> Any:
    if isinstance(written, str):
        name = written.removeprefix(PREFIX)
        written = graftrl.references.resolve(name) if ":" in name else PREFIX + name
    if not isinstance(written, str) and not callable(written):
        raise ValueError("expected a PettingZoo id or, since several copies are needed, a function that makes the env")
    return written


EnvSetting = Annotated[Any, BeforeValidator(_env)]


def make_game(source: Any, kwargs: dict[str, Any], wrappers: Sequence[Callable[[Any], Any]]) -> Game:
    pettingzoo = library()
    name = getattr(source, "__name__", source)
    try:
        env = (_registered(source.removeprefix(PREFIX)) if isinstance(source, str) else source)(**kwargs)
    except pettingzoo.env_registry.exceptions.PettingZooRegistryError as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise GraftError(f"Cannot make the env {name!r}: {error}{cause}") from None
    except TypeError as error:
        if not any(f"unexpected keyword argument {key!r}" in str(error) for key in kwargs):
            raise
        raise GraftError(f"Cannot make the env {name!r} with these env_kwargs: {error}") from None
    for wrapper in wrappers:
        env = wrapper(env)
    if not isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv):
        raise GraftError(f"Making the env gave {type(env).__name__}, which is no PettingZoo ParallelEnv or AECEnv.")
    return ParallelGame(env) if isinstance(env, pettingzoo.ParallelEnv) else TurnGame(env)


def _registered(name: str) -> Callable[..., Any]:
    """The parallel form of an env if it has one, since all its agents then act in one forward pass."""
    pettingzoo = library()
    if (namespace := name.partition("/")[0]) in REGISTRARS:
        library(REGISTRARS[namespace])
    try:
        return functools.partial(pettingzoo.make, "parallel", pettingzoo.spec("parallel", name))
    except pettingzoo.env_registry.exceptions.PettingZooRegistryError:
        known = [*pettingzoo.parallel_registry, *pettingzoo.aec_registry]
        try:
            return functools.partial(pettingzoo.make, "aec", pettingzoo.spec("aec", name))
        except pettingzoo.env_registry.exceptions.PettingZooRegistryError:
            raise GraftError(f"PettingZoo has no env {name!r}. {graftrl.suggest(name, known)}") from None
