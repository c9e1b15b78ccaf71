"""`RayCluster`: what the core calls for a run with `workers` or `learners`. Ray is imported when work begins."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import graftrl
from graftrl import GraftError
from graftrl_ray.collector import WorkerCollector
from graftrl_ray.environment import environment
from graftrl_ray.learners import Learners

if TYPE_CHECKING:
    from graftrl_ray.crew import Crew


class RayCluster(graftrl.Cluster):
    """Ray actors, on the cluster at the run's `address` or on a Ray of their own."""

    def __init__(self, run: graftrl.Algorithm) -> None:
        super().__init__(run)
        self.restarts = 0
        self.workers: WorkerCollector | None = None
        self.learners: Learners | None = None

    def collector(self) -> graftrl.Collector:
        if not self.run.config.workers:
            collector: graftrl.Collector = self.run.settings.build("collector", self.run.context)
            return collector
        self.workers = WorkerCollector(self.run, functools.partial(self._crew, "worker"))
        return self.workers

    def attach(self) -> None:
        run = self.run
        if run.assembly is None:
            raise GraftError(
                f"{type(run).__name__} makes its parts in its own way, so other processes cannot make theirs alike. "
                "It runs with neither workers nor learners."
            )
        if run.config.learners > 1:
            self.learners = Learners(run, functools.partial(self._crew, "learner"))

    def _crew(self, role: str, size: int, resident: Callable[[int], Any], gpu: bool) -> "Crew":
        with environment({"RAY_CLIENT_MODE": "0"}):  # Importing Ray would leave this set.
            from graftrl_ray.crew import Crew

        own_gpu = self.run.context.device if gpu and role == "learner" else None
        return Crew(role, size, resident, self.run.config.address, gpu, own_gpu, self._count_restart)

    def _count_restart(self, what: str, error: Exception) -> None:
        allowed = self.run.config.max_restarts
        if self.restarts >= allowed:
            raise GraftError(f"{what}, and max_restarts={allowed} allows no more restarts: {error}") from error
        self.restarts += 1
        graftrl.notify(f"{what}, and starts again (restart {self.restarts} of at most {allowed}).")

    def release(self, going_on: bool = False) -> None:
        try:
            if self.workers is not None:
                self.workers.release(going_on)
        finally:
            if self.learners is not None:
                self.learners.release()
