"""Callbacks that stop a run. It ends with its iteration, is saved, and can be resumed."""

import math
import time
from typing import Any

import graftrl
from graftrl import GraftError

LEAST_EPISODES = 10
"""A mean over fewer training episodes says too little to stop on."""


class _ByScore:
    def __init__(self, metric: str | None) -> None:
        self.metric = metric

    def graftrl_start(self, algorithm: graftrl.Algorithm) -> None:
        if self.metric == "eval_return" and not algorithm.config.eval_every:
            raise GraftError("There is no eval_return to stop on without eval_every=N.")
        self._name = self.metric or ("eval_return" if algorithm.config.eval_every else "episode_return")
        self._seen: set[str] = set()

    def graftrl_end(self, algorithm: graftrl.Algorithm) -> None:
        # A metric may first appear at any iteration, so a wrong name can be known only now.
        if algorithm.steps_left <= 0 and self._seen and self._name not in self._seen:
            advice = graftrl.suggest(self._name, self._seen)
            graftrl.notify(f"{type(self).__name__} never saw a metric {self._name!r}. {advice}")

    def _score(self, metrics: dict[str, Any]) -> float | None:
        """The value to go by, if this iteration has one."""
        self._seen.update(metrics)
        if self._name == "episode_return" and metrics.get("episodes", LEAST_EPISODES) < LEAST_EPISODES:
            return None
        return metrics.get(self._name)


class StopAtReturn(_ByScore):
    """Stops once `metric` is at least `target`: by default `eval_return` if there is one, else `episode_return`."""

    def __init__(self, target: float, metric: str | None = None) -> None:
        super().__init__(metric)
        if not math.isfinite(target):
            raise GraftError(f"The return to stop at must be a finite number, not {target}.")
        self.target = target

    def graftrl_iteration(self, algorithm: graftrl.Algorithm, metrics: dict[str, Any]) -> None:
        if (score := self._score(metrics)) is not None and score >= self.target:
            _stop(algorithm, f"{score:,.6g} has reached the target of {self.target:,.6g}")


class StopOnPlateau(_ByScore):
    """Stops once `metric` has gone `patience` steps without beating its best by more than `margin`."""

    def __init__(self, patience: float, margin: float = 0, metric: str | None = None) -> None:
        super().__init__(metric)
        if not (patience > 0 and margin >= 0):
            raise GraftError(f"The patience must be above 0 and the margin at least 0, not {patience} and {margin}.")
        self.patience, self.margin = patience, margin

    def graftrl_start(self, algorithm: graftrl.Algorithm) -> None:
        super().graftrl_start(algorithm)
        self._best, self._best_steps = -math.inf, 0
        for metrics in algorithm.history:  # A resumed run waits no longer than an unbroken one.
            self._waited(metrics)

    def graftrl_iteration(self, algorithm: graftrl.Algorithm, metrics: dict[str, Any]) -> None:
        if self._waited(metrics) >= self.patience:
            _stop(algorithm, f"the best score is still the {self._best:,.6g} of step {self._best_steps:,}")

    def _waited(self, metrics: dict[str, Any]) -> int:
        if (score := self._score(metrics)) is None:
            return 0
        if score > self._best + self.margin:
            self._best, self._best_steps = score, metrics["steps"]
        return int(metrics["steps"]) - self._best_steps


class StopAfter:
    """Stops once this call of `train` has taken `seconds`."""

    def __init__(self, seconds: float) -> None:
        if not seconds > 0:
            raise GraftError(f"The time to stop after must be above 0 seconds, not {seconds}.")
        self.seconds = seconds

    def graftrl_start(self, algorithm: graftrl.Algorithm) -> None:
        self._began = time.monotonic()

    def graftrl_iteration(self, algorithm: graftrl.Algorithm, metrics: dict[str, Any]) -> None:
        if time.monotonic() - self._began >= self.seconds:
            _stop(algorithm, f"{self.seconds:,g} seconds have passed")


def _stop(algorithm: graftrl.Algorithm, reason: str) -> None:
    graftrl.notify(f"stopping at step {algorithm.steps:,}: {reason}.")
    algorithm.stop()
