"""`WorkerCollector`: stands in for any collector, and has workers make its rollouts."""

import collections
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import graftrl
from graftrl import Batch, GraftError
from graftrl_ray import mirror, normalizers, shares, wire
from graftrl_ray.errors import Replaced
from graftrl_ray.recipe import Recipe
from graftrl_ray.worker import Delivery, Worker

if TYPE_CHECKING:
    from graftrl_ray.crew import Crew


class WorkerCollector(graftrl.Collector):
    """All but collecting is left to `own`, a collector of the run's kind in this process, with one env."""

    def __init__(self, run: graftrl.Algorithm, hire: Callable[..., "Crew"]) -> None:
        self.context, self.config, self.was_cut = run.context, run.settings.configs["collector"], False
        self._run, self._hire = run, hire
        fewer = {"num_envs": 1} if hasattr(self.config, "num_envs") else {}
        self.own: graftrl.Collector = run.settings.classes["collector"](run.context, **dict(self.config) | fewer)
        try:
            self._shares = shares.share_out(self.own, self.config, run.config.workers or 1)
            shares.check_divisible(self.own, self.config)
        except BaseException:
            self.own.close()
            raise
        self.crew: Crew | None = None
        self._calls: dict[Any, tuple[int, int]] = {}
        """The rollouts that are being made, each with its worker and version."""
        self._names: dict[int, str] = {}
        self._states: list[Any] | None = None
        """The workers' states, for as long as they have not collected since."""
        self._heritage: Any = None
        self._position, self._rollout_steps = (0, 1), 0
        self._reports: dict[str, list[Any]] = collections.defaultdict(list)

    def __getattr__(self, name: str) -> Any:
        if name == "own":
            raise AttributeError(name)
        return getattr(self.own, name)

    @property
    def steps(self) -> int:
        return self.own.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self.own.steps = steps

    @property
    def spaces(self) -> graftrl.Spaces:
        return self.own.spaces

    def evaluate(self, module: graftrl.RLModule, episodes: int, deterministic: bool = True) -> graftrl.Evaluation:
        return self.own.evaluate(module, episodes, deterministic)

    def steps_in_rollout(self) -> int | None:
        return self.own.steps_in_rollout()

    def advance(self, step: int, steps: int) -> None:
        self._position = step, steps
        self.own.advance(step, steps)

    def scheduled(self) -> dict[str, float]:
        return self.own.scheduled()

    def collect(self, module: graftrl.RLModule) -> Batch:
        """One rollout from every worker, side by side."""
        arrived = sorted(self._gather(module, 0, again=False), key=lambda arrival: arrival[0])
        return self._joined(module, [delivery for _, _, delivery in arrived])

    def arrivals(self, module: graftrl.RLModule, version: int) -> list[tuple[int, Batch]]:
        """The next rollouts to arrive, as many as there are workers, joined by the version that acted.

        A worker that delivers starts again at once, with `module` as it is now.
        """
        if self._shares[0].start is not None:
            raise GraftError(f"The workers of {type(self.own).__name__} make one rollout together, so they must wait.")
        by_version = collections.defaultdict(list)
        for _, acted, delivery in self._gather(module, version, again=True):
            by_version[acted].append(delivery)
        return [(acted, self._joined(module, by_version[acted])) for acted in sorted(by_version)]

    def _gather(self, module: graftrl.RLModule, version: int, again: bool) -> list[tuple[int, int, Delivery]]:
        crew = self.crew or self._start()
        began, self._states = time.perf_counter(), None
        left = (self._position[1] - self.steps) / self._rollout_steps if self._rollout_steps else 0
        packed = wire.pack((mirror.module_state(module), self._position, left))
        orders = crew.for_all(packed)

        def order(index: int) -> None:
            self._calls[crew.send(index, "collect", orders, self.steps)] = index, version

        for index in sorted(set(range(crew.size)) - {index for index, _ in self._calls.values()}):
            order(index)
        arrived: list[tuple[int, int, Delivery]] = []
        received = 0
        while len(arrived) < crew.size:
            # Where all are needed, they are taken in order, which spares a wait.
            call = crew.first_done(list(self._calls)) if again else next(iter(self._calls))
            index, acted = self._calls.pop(call)
            try:
                reply = crew.receive(index, call)
            except Replaced:
                order(index)
                continue
            if again:
                order(index)
            arrived.append((index, acted, wire.unpack(reply)))
            received += len(reply)
        self._rollout_steps = sum(delivery.steps for _, _, delivery in arrived)
        self._report(
            weights_bytes=len(packed),
            rollout_bytes=received,
            collect_seconds=time.perf_counter() - began,
            worker_seconds=max(delivery.seconds for _, _, delivery in arrived),
        )
        return arrived

    def _joined(self, module: graftrl.RLModule, deliveries: Sequence[Delivery]) -> Batch:
        rollouts = [delivery.rollout for delivery in deliveries]
        normalizers.learn(module, [delivery.lessons for delivery in deliveries], rollouts)
        self.own.steps += sum(delivery.steps for delivery in deliveries)
        self.own.count_episodes([episode for delivery in deliveries for episode in delivery.episodes])
        for delivery in deliveries:
            self._report(**delivery.metrics)
        rollout: Batch = wire.moved(shares.join(rollouts), self.context.device)
        return rollout

    def _report(self, **metrics: Any) -> None:
        for name, value in metrics.items():
            self._reports[name].append(value)

    def metrics(self) -> dict[str, Any]:
        """What follows from the episodes is as with no workers. The rest are means over the workers' rollouts."""
        counter = next(kind for kind in type(self.own).__mro__ if "count_episodes" in vars(kind))
        counted: dict[str, Any] = counter.metrics(self.own)  # type: ignore[attr-defined]
        reported = {name: _mean(values) for name, values in self._reports.items() if name not in counted}
        self._reports.clear()
        return counted | reported

    def _start(self) -> "Crew":
        self._names = {index: state["name"] for index, state in enumerate(self._states or ()) if state is not None}
        waiting = {index: self._states[index] for index in self._names}  # type: ignore[index]
        if self.steps and not waiting and not self.own.was_cut and self._shares[0].start is None:
            graftrl.notify("the workers start new episodes, in place of those that were in progress.")
        device = self._run.config.worker_device
        resident = functools.partial(self._resident, Recipe(self._run, ("collector", "module"), device), waiting)
        self.crew = self._hire(len(self._shares), resident, device == "cuda")
        if any(self.crew.ask_all("was_cut")):
            self._run.buffer.cut()
        return self.crew

    def _resident(self, recipe: Recipe, waiting: dict[int, Any], index: int) -> Callable[[], Worker]:
        """A saved state serves once. A worker without one gets new seeds, so that it repeats no episode."""
        if (state := waiting.pop(index, None)) is None:
            name = f"worker {index} after {self.steps} steps"
            before = self._names.get(index, "")
            self._names[index] = f"{before}, again" if before.startswith(name) else name
            self._run.buffer.cut()
        return functools.partial(Worker, recipe, self._shares[index], self._names[index], state, self._heritage)

    def _fetch_states(self) -> None:
        if self.crew is None or self._states is not None:
            return
        answers = self.crew.ask_all("state")
        replaced = {index for index, answer in enumerate(answers) if answer is None}
        self._calls = {call: order for call, order in self._calls.items() if order[0] not in replaced}
        states = [answer and wire.unpack(answer) | {"name": self._names[i]} for i, answer in enumerate(answers)]
        if first := next(filter(None, states), None):
            self._heritage = first["collector"]
            self.own.inherit(self._heritage)
        self._states = states

    def state_dict(self) -> dict[str, Any]:
        """That of `own`, which a run without workers can load, with the workers' beside it."""
        self._fetch_states()
        return self.own.state_dict() | {"workers": self._states or []}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.release()
        self._heritage = {name: value for name, value in state.items() if name != "workers"}
        self.own.load_state_dict(self._heritage)
        self._states = state["workers"] if len(state.get("workers", ())) == len(self._shares) else None

    def release(self, going_on: bool = False) -> None:
        """End the workers. The next rollout starts new ones."""
        with contextlib.ExitStack() as ending:
            if self.crew is not None:
                ending.callback(self.crew.close)
                ending.callback(vars(self).update, crew=None, _calls={})
            if going_on:
                self._fetch_states()

    def close(self) -> None:
        self.release()
        self.own.close()


def _mean(values: list[Any]) -> Any:
    numbers = [value for value in values if isinstance(value, int | float)]
    return statistics.fmean(numbers) if numbers else values[-1]
