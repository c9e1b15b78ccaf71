"""`TextCollector`: groups of replies to the questions of a text env."""

import functools
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

import graftrl
from graftrl import Batch, GraftError
from graftrl_text import episodes as playing
from graftrl_text import extractors, naming, verifiers
from graftrl_text.causal_lm import CausalLM, text_spaces
from graftrl_text.dataset import Dataset, Order
from graftrl_text.episodes import Episode
from graftrl_text.multi_step import MultiStepEnv
from graftrl_text.single_step import SingleStepEnv
from graftrl_text.task import CALLING_SETTINGS, DATASET_SETTINGS, SCORING_SETTINGS, Start, Task, is_single_step

TIE_WINDOW = 40
TIE_SHARE = 0.9
"""The user is told when this share of the last `TIE_WINDOW` groups had equal rewards."""


@dataclass(frozen=True)
class TextEvaluation(graftrl.Evaluation):
    """`returns` and `lengths` (in tokens) are those of the scored episodes."""

    accuracy: float | None = None
    """The mean of the reward part called `correct`, over all episodes. It is the verifier's, if there is one."""
    unscored: int = 0
    samples: list[dict[str, Any]] = field(default_factory=list, repr=False)

    @property
    def mean(self) -> float:
        return super().mean if self.returns else math.nan

    @property
    def std(self) -> float:
        return super().std if self.returns else math.nan

    def summary(self) -> dict[str, Any]:
        summary = {name: value for name, value in super().summary().items() if name != "samples"}
        return summary if self.returns else summary | {"mean": None, "std": None}

    def __str__(self) -> str:
        if not self.returns:
            return f"All {self.unscored} episodes went unscored"
        accuracy = "" if self.accuracy is None else f"Accuracy {self.accuracy:.1%}. "
        return accuracy + super().__str__() + f"; {self.unscored} more went unscored" * bool(self.unscored)


class TextCollector(graftrl.Collector):
    """Samples a group of replies to each of some prompts, and has a text env score them."""

    class Config(graftrl.Collector.Config):
        data: Any = None
        """A .jsonl, .json or .csv file, or `file.py:name` of a function that gives rows or a dataset."""
        eval_data: Any = None
        """The same, to evaluate on; none means rows held out of `data`."""
        held_out: Annotated[int, Field(ge=0)] | None = None
        """Questions to hold out; none means a tenth, and at most 200."""
        env: Any = None
        """Your subclass of MultiStepEnv or SingleStepEnv, or a function that makes one."""
        env_kwargs: dict[str, Any] = {}
        """Arguments for `env`."""
        prompts_per_step: graftrl.Count = 8
        """Prompts in an update."""
        group_size: graftrl.Count = 8
        """Replies to each prompt."""
        steps_per_rollout: graftrl.Count = 1
        """Sample the prompts of this many updates at once. All but the first then learn from an older policy's."""
        question_column: str | None = None
        """It holds text or chat messages; none means question, prompt, messages or problem."""
        answer_column: str = "answer"
        """The column of gold answers."""
        answer_extractor: Any = None
        """Finds the gold answer in its column; none means after ####, else in a box, else all of it."""
        system_prompt: str | None = None
        """Put before each prompt that has none of its own."""
        strict: bool = True
        """Stop at a bad row. Otherwise bad rows are skipped and counted."""
        min_rows: graftrl.Count = 1
        """Refuse data with fewer usable rows."""
        extractor: Any = None
        """Finds the answer in a reply: auto, boxed, after:MARKER, tag:NAME, regex:PATTERN, last_number or whole."""
        verifier: Any = None
        """Judges that answer: auto, exact, numeric, math or file.py:name. Beside a reward_fn, only if given."""
        reward_fn: graftrl.Reference | None = None
        """A function of the reply and the row, to a number, named parts, or None for unscored."""
        timeout: Annotated[float, Field(gt=0)] | None = None
        """Seconds after which a call of the verifier, the reward_fn or an env's `respond` is stopped."""
        workers: graftrl.Count | None = None
        """Such calls to run side by side. Write it as collector.workers."""

        @pydantic.field_validator("data", "eval_data", "env")
        @classmethod
        def _located(cls, source: Any, info: pydantic.ValidationInfo) -> Any:
            if isinstance(source, str) and source.lower() == "none":
                return None
            if info.field_name == "env":
                env = graftrl.references.resolve(source) if isinstance(source, str) else source
                if not (env is None or callable(env) or isinstance(env, SingleStepEnv | MultiStepEnv)):
                    raise ValueError("expected a SingleStepEnv or a MultiStepEnv, or what makes one")
                return env
            if isinstance(source, str) and source.rpartition(":")[2].isidentifier() and ":" in source:
                return graftrl.references.resolve(source)
            return Path(source).expanduser().resolve() if isinstance(source, str | os.PathLike) else source

        @pydantic.field_validator("answer_extractor", "extractor", "verifier")
        @classmethod
        def _named(cls, written: Any, info: pydantic.ValidationInfo) -> Any:
            if written is None or (isinstance(written, str) and written.lower() == "none"):
                return None
            return naming.setting(written, verifiers.NAMED if info.field_name == "verifier" else extractors.NAMED)

        @pydantic.model_validator(mode="after")
        def _has_a_task(self) -> Self:
            if self.data is None and self.env in (None, SingleStepEnv):
                raise ValueError("give `data`, a file of questions and answers, or a text `env`")
            return self

        def unused(self) -> dict[str, str]:
            unused: dict[str, str] = {}
            if not is_single_step(self.env):
                unused |= dict.fromkeys(SCORING_SETTINGS, "the env gives the rewards")
                if isinstance(self.env, SingleStepEnv):
                    unused |= dict.fromkeys(CALLING_SETTINGS, "the env is made already")
                if self.data is None:
                    reading = {*DATASET_SETTINGS, "min_rows"} - {"system_prompt"}
                    unused |= dict.fromkeys(reading, "there is no `data` to read")
                    if not isinstance(self.env, SingleStepEnv) and isinstance(self.env, MultiStepEnv | type):
                        unused |= dict.fromkeys(("held_out", "eval_data"), "there is no `data`")
            if isinstance(self.data, Dataset) or isinstance(self.env, SingleStepEnv):
                unused |= dict.fromkeys((*DATASET_SETTINGS, "min_rows"), "the dataset is made already")
            if not callable(self.env):
                unused["env_kwargs"] = "there is no env to make"
            if self.eval_data is not None:
                unused["held_out"] = "eval_data is what is held out"
            return unused

    config: Config

    def setup(self) -> None:
        self.task = Task(self.config)
        self.latest: list[Episode] = []
        """The episodes of the last rollout, group by group."""
        self._order = Order(len(self.task.train), self.context.seed("questions"))
        self._unreported: list[Episode] = []
        self._ties: list[bool] = []
        self._told: set[str] = set()

    @functools.cached_property
    def spaces(self) -> graftrl.Spaces:
        return text_spaces(self.task.system_prompt)

    @property
    def can_evaluate(self) -> bool:
        return bool(self.task.held_out) or not self.task.train

    @property
    def rollouts(self) -> int:
        return self.steps // self.steps_in_rollout()

    def check_prompts(self, module: CausalLM) -> None:
        """Refuse a prompt that is too long now, rather than when it comes up."""
        room = module.context_length - module.config.max_reply_tokens
        for problem in (*self.task.train, *self.task.held_out):
            # A token is at least a byte, so most prompts need no tokenising.
            if len(module.chat.render(problem.messages).encode(errors="replace")) + 8 > room:
                module.check_fits(module.chat.prompt(problem.messages), problem.where)

    def collect(self, module: graftrl.RLModule) -> Batch:
        """`[group_size, prompts]`: each column is a group. `steps` counts the prompts."""
        config, train = self.config, self.task.train
        count = self.steps_in_rollout()
        self._order.position = self.steps
        problems = [train[index] for index in self._order.take(count)] if train else [None] * count
        starts = [(problem, self.context.seed(f"episode {self.steps + i}")) for i, problem in enumerate(problems)]
        played = self._play(module, [start for start in starts for _ in range(config.group_size)], False)
        if not self.steps and all(episode.error for episode in played):
            raise GraftError(f"No reply could be scored: {played[0].error}")
        self.steps += count
        self.count_episodes(played)
        return playing.as_rollout(played, config.group_size, self.context.device)

    def count_episodes(self, episodes: list[Episode]) -> None:
        self.latest = episodes
        self._unreported += episodes
        self._watch_ties()

    def steps_in_rollout(self) -> int:
        return self.config.prompts_per_step * self.config.steps_per_rollout

    def settings_for(self, steps: int) -> dict[str, Any]:
        return {"prompts_per_step": steps, "steps_per_rollout": 1}

    def _play(self, module: graftrl.RLModule, starts: Sequence[Start], deterministic: bool) -> list[Episode]:
        if not isinstance(module, CausalLM):
            raise GraftError(f"A text env needs a CausalLM as its module, not a {type(module).__name__}.")
        with self.task.begin(starts) as (openings, respond):
            episodes = [Episode(messages, module.chat.prompt(messages)) for messages in openings]
            for episode, (problem, _) in zip(episodes, starts, strict=True):
                module.check_fits(episode.prompt, "the env" if problem is None else problem.where)
            playing.play(module, episodes, respond, deterministic)
        for episode in episodes:
            if episode.error:
                self._tell("error", f"A reply is left unscored, as more may be (see `unscored`): {episode.error}")
            if episode.overflowed:
                self._tell("overflow", f"An episode was truncated at the model's {module.context_length:,} tokens.")
        return episodes

    def _tied(self, episodes: list[Episode]) -> list[bool]:
        size = self.config.group_size
        groups = (episodes[start : start + size] for start in range(0, len(episodes), size))
        return [len({episode.reward for episode in group} - {None}) < 2 for group in groups]

    def _watch_ties(self) -> None:
        self._ties = (self._ties + self._tied(self.latest))[-TIE_WINDOW:]
        if len(self._ties) >= TIE_WINDOW / 4 and statistics.fmean(self._ties) >= TIE_SHARE:
            cut = statistics.fmean(episode.cut for episode in self.latest)
            self._tell(
                "ties",
                f"In {sum(self._ties)} of the last {len(self._ties)} groups all rewards tie, and those teach nothing. "
                "The task is too hard or too easy, group_size is too small, or the answers are not found: see "
                "samples.jsonl." + f" {cut:.0%} of the replies were cut at max_reply_tokens." * (cut > 0.5),
            )

    def _tell(self, subject: str, message: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            graftrl.notify(message)

    def evaluate(self, module: graftrl.RLModule, episodes: int, deterministic: bool = True) -> TextEvaluation:
        """One reply to each held-out question, up to `episodes` of them."""
        if not self.can_evaluate:
            raise GraftError("No questions are held out. Give some as eval_data=FILE.")
        if episodes < 1:
            raise GraftError(f"An evaluation needs at least one episode, not {episodes}.")
        problems: list[Any] = [*self.task.held_out[:episodes]]
        problems = problems or [None] * episodes
        starts = [(problem, self.context.seed(f"evaluation {i}")) for i, problem in enumerate(problems)]
        with self.context.stream("evaluation"):
            played = self._play(module, starts, deterministic)
        scored = [(episode.reward, sum(episode.sampled)) for episode in played if episode.reward is not None]
        if not scored and played[0].error:
            raise GraftError(f"No reply could be scored: {played[0].error}")
        return TextEvaluation(
            [reward for reward, _ in scored],
            [length for _, length in scored],
            _accuracy(played),
            len(played) - len(scored),
            [episode.record() for episode in played],
        )

    def metrics(self) -> dict[str, Any]:
        played, self._unreported = self._unreported, []
        if not played:
            return {}
        parts = [episode.parts for episode in played]
        values: dict[str, list[Any]] = {
            "episode_return": [episode.reward for episode in played if episode.reward is not None],
            "reply_tokens": [sum(episode.sampled) for episode in played],
            "cut_replies": [episode.cut for episode in played],
            "unscored": [episode.reward is None for episode in played],
            "tied_groups": self._tied(played),
        }
        for name in sorted(set().union(*parts) - {"reward"}):
            values[f"reward_{name}"] = [part[name] for part in parts if name in part]
        return {name: statistics.fmean(found) for name, found in values.items() if found}

    def close(self) -> None:
        self.task.close()


def _accuracy(episodes: list[Episode]) -> float | None:
    if not any("correct" in episode.parts for episode in episodes):
        return None
    return statistics.fmean(episode.parts.get("correct", 0) for episode in episodes)
