"""From an id, a function or a vector env to the vector env that is stepped."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from pydantic import BeforeValidator

from graftrl import references, spaces
from graftrl.errors import GraftError
from graftrl.gym.in_process import InProcess
from graftrl.gym.tracked import Tracked
from graftrl.gym.workers import Workers

AnyVectorEnv = VectorEnv[Any, Any, Any]


def _env(written: Any) -> Any:
    if isinstance(written, str) and ":" in written:
        module, name = references.import_source(written)
        # `module:Env-v0` is Gymnasium's way to name an env that importing the module registers.
        if not hasattr(module, name) and any(name in (spec.id, spec.name) for spec in gymnasium.registry.values()):
            return references.absolute(written)
        written = references.resolve(written)
    if isinstance(written, gymnasium.Env):
        raise ValueError("several copies of the env are needed, so give a function or class that makes one")
    if not isinstance(written, str | VectorEnv) and not callable(written):
        raise ValueError("expected a Gymnasium id, a function that makes an env, or a VectorEnv")
    return written


EnvSetting = Annotated[Any, BeforeValidator(_env)]


@dataclass(frozen=True)
class Recipe:
    """How to make an env."""

    env: Any
    kwargs: dict[str, Any]
    wrappers: Sequence[Callable[[Any], Any]] = ()
    info_columns: Sequence[str] = ()
    observed_info: Sequence[str] = ()

    def vector(self, count: int, mode: str = "sync") -> AnyVectorEnv:
        """`count` envs. A vector env that was given, or that the function returns, is taken as it is."""
        source = self.env
        if isinstance(source, str):
            with _explained(f"env {source!r}"):
                source = gymnasium.envs.registration._find_spec(source.rpartition(":")[2])
        if mode == "native":
            if not isinstance(source, EnvSpec) or source.vector_entry_point is None:
                raise GraftError(f"{self.env!r} has no native vector env. Use vector=sync or vector=subprocess.")
            with _explained(f"env {source.id!r}"):
                source = gymnasium.make_vec(source, count, "vector_entry_point", **self.kwargs)
        first = source if isinstance(source, VectorEnv) else _bare(source, self.kwargs)
        if isinstance(first, VectorEnv):
            for kind in self.wrappers:
                if isinstance(kind, type) and issubclass(kind, gymnasium.Wrapper):
                    raise GraftError(f"{kind.__name__} wraps single envs, but this env is a vector env.")
            return functools.reduce(lambda env, wrapper: wrapper(env), self.wrappers, first)
        first = self._dressed(first)
        make = functools.partial(self._single, source)
        if mode == "subprocess":
            first.close()
            return Workers([make] * count)
        makers: list[Any] = [lambda: first] + [make] * (count - 1)
        return InProcess(makers)

    def _single(self, source: Any) -> Tracked:
        return self._dressed(_bare(source, self.kwargs))

    def _dressed(self, env: Any) -> Tracked:
        for wrapper in self.wrappers:
            with _explained(f"wrapper {getattr(wrapper, '__name__', wrapper)}"):
                env = wrapper(env)
        if not isinstance(env, gymnasium.Env):
            raise GraftError(
                f"Making the env gave {type(env).__name__}, which is not a gymnasium.Env. "
                "Another kind of env needs its own collector=NAME; `graftrl plugins` lists them."
            )
        for name in ("observation_space", "action_space"):
            if not hasattr(env, name):
                raise GraftError(f"The env {type(env.unwrapped).__name__} has no {name}.")
        spaces.Spaces(env.observation_space, env.action_space)  # Refuses what cannot be served, by name.
        return Tracked(env, self.info_columns, self.observed_info)


def _bare(source: Any, kwargs: dict[str, Any]) -> Any:
    name = source.id if isinstance(source, EnvSpec) else getattr(source, "__name__", "function")
    with _explained(f"env {name!r}"):
        return gymnasium.make(source, **kwargs) if isinstance(source, EnvSpec) else source(**kwargs)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """Tell the user's mistakes in naming an env apart from faults in the env's own code."""
    try:
        yield
    except (gymnasium.error.Error, ImportError) as error:
        raise GraftError(f"Cannot make the {what}: {error}") from None
    except TypeError as error:
        refusal = error.__cause__ or error
        # If the traceback never enters the env's code, the call itself was refused.
        frames = refusal.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith(_CALLERS):
            frames = frames.tb_next
        if frames is None:
            raise GraftError(f"Cannot make the {what} with the arguments given: {refusal}") from None
        raise


_CALLERS = ("graftrl.", "gymnasium.envs.registration", "contextlib")
