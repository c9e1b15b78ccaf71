"""`Task`: a run's env and its problems, some of them held out."""

import contextlib
import copy
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from graftrl import GraftError, notify
from graftrl_text.dataset import Dataset, Problem
from graftrl_text.episodes import Respond
from graftrl_text.messages import Messages
from graftrl_text.multi_step import MultiStepEnv
from graftrl_text.single_step import SingleStepEnv
from graftrl_text.turns import Turns

DATASET_SETTINGS = ("question_column", "answer_column", "answer_extractor", "system_prompt", "strict")
SCORING_SETTINGS = ("extractor", "verifier", "reward_fn")
CALLING_SETTINGS = ("timeout", "workers")
MOST_HELD_OUT = 200

Start = tuple[Problem | None, int]
"""What an episode begins from: a problem if there is data, and a seed."""


def is_single_step(env: Any) -> bool:
    """Whether the `env` setting leaves the run to make a `SingleStepEnv` out of its data."""
    return env is None or (isinstance(env, type) and issubclass(env, SingleStepEnv))


class Task:
    """`train` and `held_out` are empty for a multi-step env that makes up its own problems."""

    def __init__(self, config: Any) -> None:
        self._config = config
        env = config.env
        options = {name: getattr(config, name) for name in DATASET_SETTINGS}
        if is_single_step(env):
            names, fields = (
                (*DATASET_SETTINGS, *SCORING_SETTINGS, *CALLING_SETTINGS, "min_rows"),
                type(config).model_fields,
            )
            given = {name: value for name in names if (value := getattr(config, name)) != fields[name].default}
            kind: Any = env or SingleStepEnv
            env = kind(*[config.data] * (config.data is not None), **given, **config.env_kwargs)
        elif callable(env):
            env = env(**config.env_kwargs)
            if isinstance(env, SingleStepEnv) and (config.timeout or config.workers):
                raise GraftError("`timeout` and `workers` would have no effect here. Give them to the SingleStepEnv.")
        self._single = env if isinstance(env, SingleStepEnv) else None
        if self._single is not None:
            if config.data is not None and not is_single_step(config.env):
                raise GraftError("This SingleStepEnv has its own rows, so `data` would have no effect.")
            dataset: Dataset | None = self._single.dataset
        elif isinstance(env, MultiStepEnv):
            dataset = None if config.data is None else _dataset(config.data, options | {"min_rows": config.min_rows})
            self._turns = Turns(type(env), config.timeout, config.workers)
            if env is not config.env:
                env.close()
        else:
            raise GraftError(f"The env must be a SingleStepEnv or a MultiStepEnv, not a {type(env).__name__}.")
        self.system_prompt = config.system_prompt or getattr(env, "system_prompt", None)
        if dataset is not None:
            self.system_prompt = dataset.options["system_prompt"] or self.system_prompt
            options = dataset.options
        self.train: list[Problem] = [] if dataset is None else list(dataset)
        self.held_out: list[Problem] = []
        if config.eval_data is not None:
            self.held_out = list(_dataset(config.eval_data, options))
            asked = set(map(_fingerprint, self.train))
            if shared := sum(_fingerprint(problem) in asked for problem in self.held_out):
                notify(f"{shared:,} of the {len(self.held_out):,} questions in eval_data are in the training data too.")
        elif self.train:
            self.train, self.held_out = _split(self.train, config.held_out)

    @contextlib.contextmanager
    def begin(self, starts: Sequence[Start]) -> Iterator[tuple[list[Messages], Respond]]:
        """The first messages of an episode from each start, and the function that answers their replies."""
        if (single := self._single) is not None:
            problems = [problem for problem, _ in starts if problem is not None]
            yield (
                [problem.messages for problem in problems],
                lambda replies: single.score(list(replies.values()), [problems[index] for index in replies]),
            )
            return
        with contextlib.ExitStack() as stack:
            envs = [stack.enter_context(contextlib.closing(self._new_env())) for _ in starts]

            yield (
                [env.reset(seed, problem).messages for env, (problem, seed) in zip(envs, starts, strict=True)],
                lambda replies: self._turns([envs[index] for index in replies], list(replies.values())),
            )

    def _new_env(self) -> MultiStepEnv:
        config = self._config
        env: MultiStepEnv = config.env(**config.env_kwargs) if callable(config.env) else copy.deepcopy(config.env)
        env.system_prompt = self.system_prompt
        return env

    def close(self) -> None:
        (self._turns if self._single is None else self._single).close()


def _dataset(source: Any, options: dict[str, Any]) -> Dataset:
    return source if isinstance(source, Dataset) else Dataset(source, **options)


def _fingerprint(problem: Problem) -> bytes:
    asked = [message["content"] for message in problem.messages if message["role"] != "system"]
    return hashlib.sha256(json.dumps(asked).encode()).digest()


def _split(problems: list[Problem], held_out: int | None) -> tuple[list[Problem], list[Problem]]:
    """By a hash of the question, so that no seed, order of rows or repeated question lets one into both."""
    prints = list(map(_fingerprint, problems))
    distinct = dict(zip(prints, problems, strict=True))
    count = min(math.ceil(len(distinct) / 10), MOST_HELD_OUT) if held_out is None else held_out
    if count >= len(distinct):
        raise GraftError(
            f"The data has {len(distinct)} distinct questions, so holding out {count} leaves none to train on. "
            "Give more, or eval_data, or set held_out=0."
        )
    held = {key: distinct[key] for key in sorted(distinct)[:count]}
    return [problem for problem, key in zip(problems, prints, strict=True) if key not in held], list(held.values())
