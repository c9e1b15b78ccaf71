"""`GRPO`: the loop for language models, in which a step is one update."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import graftrl
from graftrl import GraftError
from graftrl.settings import Settings
from graftrl_text import samples
from graftrl_text.buffer import GroupReplay
from graftrl_text.causal_lm import CausalLM
from graftrl_text.collector import TextCollector
from graftrl_text.learner import GRPOLearner

LORA_LR = 1e-4
LEAST_CAPACITY = 10_000
"""A saved buffer cannot change its capacity, so this leaves a resumed run room to change its sizes."""
EVALUATION_SAMPLES = 8


class GRPO(graftrl.Algorithm):
    """Group relative policy optimisation, and its relatives, on a language model."""

    defaults = {"collector": TextCollector, "module": CausalLM, "learner": GRPOLearner, "buffer": GroupReplay}

    class Config(graftrl.Algorithm.Config):
        steps: graftrl.Count = 200
        """The budget of updates. Schedules run over it."""
        checkpoint_every: graftrl.Count | None = 50
        """Steps between checkpoints. There is also one at the start, at the end and on a signal."""
        keep_checkpoints: graftrl.Count = 2
        """How many of the latest checkpoints to keep, beside the best."""
        eval_episodes: graftrl.Count = 200
        """The most held-out questions in an evaluation."""
        sample_every: graftrl.Count = 10
        """Rollouts between the groups that are written to samples.jsonl."""

        def unused(self) -> dict[str, str]:
            unused = super().unused() | {"gamma": "an episode's rewards are added up"}
            return unused if self.accelerate != "on" else unused | {"accelerate": "language models run eagerly"}

    config: Config
    collector: TextCollector
    module: CausalLM
    buffer: GroupReplay

    @classmethod
    def complete(cls, settings: Settings, given: Mapping[str, Any]) -> Settings:
        configs = dict(settings.configs)
        collector, buffer, learner = configs["collector"], configs["buffer"], configs["learner"]
        for kind, base in (("collector", TextCollector), ("module", CausalLM), ("buffer", GroupReplay)):
            if not issubclass(settings.classes[kind], base):
                raise GraftError(f"The {kind} of {cls.__name__} must be a graftrl_text.{base.__name__}.")
        if buffer.max_uses is None and buffer.max_age is None and buffer.eviction is None:
            raise GraftError("With neither max_uses nor max_age, the first replies would be trained on for ever.")
        # A rollout comes when less than a draw is left, so this much is never passed.
        capacity = max(collector.prompts_per_step * (collector.steps_per_rollout + 1), LEAST_CAPACITY)
        configs["buffer"] = buffer.model_copy(update={"batch_size": collector.prompts_per_step, "capacity": capacity})
        named = {name.rpartition(".")[2] for name in given}
        new_adapter = "lora_rank" in named and configs["module"].lora_rank is not None
        if new_adapter and "lr" not in named and learner.lr == GRPOLearner.Config().lr:
            configs["learner"] = learner.model_copy(update={"lr": graftrl.Schedule.parse(LORA_LR)})
        return replace(settings, configs=configs)

    def setup(self) -> None:
        super().setup()
        self.collector.check_prompts(self.module)
        if self.config.eval_every is not None and not self.collector.can_evaluate:
            raise GraftError("eval_every needs questions to evaluate on, and none are held out.")
        self._scores: dict[str, float] = {}
        self._rewound = False

    @property
    def steps(self) -> int:
        return self.learner.updates

    def step(self) -> None:
        if self.folder is not None and not self._rewound:
            samples.rewind(self.folder.path, self.steps)
            self._rewound = True
        untrained = self._score("untrained") if self.steps == 0 else []
        # A version is a number of updates, so that `max_age` does not depend on `iteration_steps`.
        version = self.steps
        if fresh := not self.buffer.ready(version=version):
            self.buffer.add(self.prepare(self.learner, self.collector.collect(self.module)), version=version)
        for batch in self.buffer.batches(version=version):
            self.buffer.feedback(batch, self.learner.update(batch))
        if self.steps == version:
            raise GraftError("The buffer has evicted fresh replies, and has too few left for an update.")
        self._write_samples(0, "untrained", untrained)
        if fresh and (self.collector.rollouts - 1) % self.config.sample_every == 0:
            group = self.collector.latest[: self.collector.config.group_size]
            self._write_samples(self.steps, "training", [episode.record() for episode in group])
        if self.steps_left == 0:
            self._write_samples(self.steps, "trained", self._score("trained"))

    def _write_samples(self, steps: int, source: str, records: list[dict[str, Any]]) -> None:
        if self.folder is not None and records:
            samples.append(self.folder.path, steps, source, records)

    def _score(self, stage: str) -> list[dict[str, Any]]:
        """Evaluate for the metrics and the user. Returns some of the episodes."""
        if not self.collector.can_evaluate:
            return []
        logger = logging.getLogger("graftrl")
        logger.info("graftrl: Scoring the %s model on held-out questions.", stage)
        evaluation = self.collector.evaluate(self.module, self.config.eval_episodes)
        logger.info("graftrl: %s", evaluation)
        self._scores[f"{stage}_return"] = evaluation.mean
        if evaluation.accuracy is not None:
            self._scores[f"{stage}_accuracy"] = evaluation.accuracy
        return evaluation.samples[:EVALUATION_SAMPLES]

    def metrics(self) -> dict[str, Any]:
        scores, self._scores = self._scores, {}
        return super().metrics() | scores

    def train(self, until: int | None = None) -> Self:
        """Train, and then write the model to `model/` in the run's folder, in Hugging Face's format."""
        super().train(until)
        if self.folder is not None:
            with self.folder.locked():
                self.module.save_pretrained(self.folder.path / "model", replace=True)
        return self
