"""`Algorithm`: wires the parts together, and trains, evaluates and saves."""

import contextlib
import secrets
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field

from graftrl import hardware, signals
from graftrl.assembly import Assembly, assembly_of
from graftrl.batch import Batch, check_columns
from graftrl.buffer import Buffer
from graftrl.capture.accelerator import Accelerator
from graftrl.cluster import Cluster, cluster_for
from graftrl.collector import Collector, Evaluation
from graftrl.config import Count
from graftrl.errors import GraftError
from graftrl.journal import Journal
from graftrl.learner import Learner
from graftrl.module import RLModule
from graftrl.part import Context, Part, with_scheduled
from graftrl.progress import ProgressDisplay
from graftrl.registry import registry
from graftrl.run_folder import RunFolder
from graftrl.settings import KINDS, Settings


class Algorithm(Part):
    """A subclass names its parts and their settings in `defaults`. Make one with `graftrl.make`."""

    defaults: ClassVar[Mapping[str, Any]] = {"collector": "graftrl/gym", "buffer": "graftrl/rollout"}
    kinds: ClassVar[Sequence[str]] = tuple(KINDS)
    """The parts that the run's settings choose. An algorithm that leaves one out makes its own."""

    class Config(Part.Config):
        steps: Count = 100_000
        """The budget of env steps. Schedules run over it."""
        seed: Annotated[int, Field(ge=0, lt=2**63)] = Field(default_factory=lambda: secrets.randbelow(2**31))
        """Seeds the envs, acting, sampling and the initial weights. One is drawn and saved if not given."""
        gamma: Annotated[float, Field(ge=0, le=1)] = 0.99
        """The discount."""
        device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
        """auto, cpu, cuda or cuda:N."""
        accelerate: Literal["auto", "on", "off"] = "auto"
        """Compile the update and the acting step: when the run is long enough to gain, always, or never."""
        threads: Count | None = None
        """Torch's threads while training; none means one for small networks and batches, and else all."""
        iteration_steps: Count = 1
        """An iteration repeats the loop until it holds at least this many steps."""
        checkpoint_every: Count | None = 100_000
        """Steps between checkpoints. There is also one at the start, at the end and on a signal."""
        keep_checkpoints: Count = 3
        """How many of the latest checkpoints to keep, beside the best."""
        eval_every: Count | None = None
        """Steps between evaluations, which choose the best checkpoint."""
        eval_episodes: Count = 10
        """Episodes in an evaluation."""
        init_from: Path | None = None
        """A run or checkpoint whose weights a new run starts from."""
        workers: Annotated[int, Field(ge=0)] | None = None
        """Processes that share out the envs and collect; 0 or none means this one. It needs a cluster plugin."""
        learners: Count = 1
        """Processes that each take a shard of every batch, this one among them. It needs a cluster plugin."""
        address: str | None = None
        """The cluster that they run on; none means this machine."""
        max_restarts: Annotated[int, Field(ge=0)] = 10
        """How many of them may die, and be replaced, before the run fails."""
        worker_device: Literal["cpu", "cuda"] = "cpu"
        """Where workers act: cpu, or cuda for a GPU each."""

        @property
        def spreads(self) -> bool:
            return bool(self.workers) or self.learners > 1

        def unused(self) -> dict[str, str]:
            idle = () if self.spreads else ("address", "max_restarts")
            return dict.fromkeys(idle if self.workers else (*idle, "worker_device"), "there are no workers")

    config: Config
    cluster: Cluster | None = None
    collector: Collector
    assembly: Assembly | None = None
    module: RLModule
    learner: Learner
    buffer: Buffer[Any]

    def __init__(self, settings: Settings, callbacks: Sequence[Any] = (), quiet: bool = False) -> None:
        self.settings = settings
        if not isinstance(callbacks, Sequence):
            callbacks = [callbacks]
        self.callbacks = [*callbacks] if quiet else [*callbacks, ProgressDisplay()]
        self.version = 0
        """Iterations so far."""
        self.journal = Journal(settings, self._snapshot, lambda path: self._emit("graftrl_checkpoint", path=path))
        self._seconds = 0.0
        self._stopping = False
        self._build(hardware.device(settings.configs["algorithm"].device))
        # Which device is faster depends on the networks, which are known only once they are built.
        if self.config.device == "auto" and (faster := hardware.best_device(self.module)) != self.context.device:
            self.close()
            self._build(faster)
        batch_size = getattr(self.buffer.config, "batch_size", None)
        self._threads = self.config.threads or hardware.best_threads(self.module, batch_size)

    def _build(self, device: torch.device) -> None:
        self.configure(dict(self.settings.configs["algorithm"]), device)
        self.accelerator = Accelerator(self.config.accelerate)
        self.context = Context(self.config.gamma, device, np.random.SeedSequence(self.config.seed), self.accelerator)
        self.cluster = cluster_for(self)
        self._random = self.context.stream("learning")
        try:
            with self.context.stream("weights"), hardware.threads(1):
                self.setup()
            if self.cluster is not None:
                self.cluster.attach()
        except BaseException:
            self.close()
            raise

    @classmethod
    def complete(cls, settings: Settings, given: Mapping[str, Any]) -> Settings:
        """Check and complete what spans several parts. `given` is what the caller has just written.

        A `Config` with `extra="allow"` holds the settings that no part has claimed. Code that settings
        name must be resolved here or in a `Config`, where a checkpoint's references need trust.
        """
        return settings

    def budget(self) -> int | None:
        """The steps of a new run that is given none. None leaves the setting's default."""
        return self.collector.budget()

    def setup(self) -> None:
        """Make the parts."""
        self.collector = self.cluster.collector() if self.cluster else self.settings.build("collector", self.context)
        spaces = self.collector.spaces
        self.assembly = assembly_of(spaces)(self.settings, spaces, self.context)
        self.module = self.assembly.module()
        self.learner = self.assembly.learner(self.module)
        self.buffer = self.assembly.buffer()
        self.buffer.attach(self.module)

    def initialize(self) -> None:
        """Finish the weights that a new run starts from, after any `init_from`. A resumed run does not call this."""
        if self.assembly is not None:
            self.assembly.initialize(self.module)
        self.learner.reset_targets()

    def set_budget(self, steps: int) -> None:
        """Change the setting `steps`."""
        written = self.settings.configs["algorithm"].model_copy(update={"steps": steps})
        self.settings.configs["algorithm"] = written
        self.configure(dict(written), self.context.device)

    def step(self) -> None:
        """The loop. Override this only if the order of work really differs."""
        rollout = self.collector.collect(self.module)
        self.buffer.add(self.prepare(self.learner, rollout), version=self.version)
        self.learn(self.learner, self.buffer)

    def prepare(self, learner: Learner, rollout: Batch) -> Batch:
        """`learner.prepare`, in eval mode and without gradients."""
        if type(learner).prepare is Learner.prepare:
            return rollout
        with torch.no_grad():
            prepared = learner.eval().prepare(rollout)
        self.accelerator.doubt()
        if not isinstance(prepared, dict):
            raise GraftError("`prepare` must return the rollout with its new columns: `rollout | {...}`.")
        check_columns(prepared, prepared.keys() - rollout.keys())
        return prepared

    def learn(self, learner: Learner, buffer: Buffer[Any]) -> None:
        """Update on each batch that the buffer gives, unless an update says to stop."""
        with self.accelerator.steady() if learner.steady else contextlib.nullcontext():
            for batch in buffer.batches(version=self.version):
                update = learner.update(batch)
                buffer.feedback(batch, update)
                if update.stop:
                    break

    @property
    def steps(self) -> int:
        return self.collector.steps

    @property
    def steps_left(self) -> int:
        """How long the present work goes on. `train` ends when there are none."""
        return self.config.steps - self.steps

    @property
    def steady(self) -> bool:
        """Whether `step` changes only tensors, or calls `accelerator.doubt` when it may have changed more."""
        return type(self).step is Algorithm.step and self.learner.steady

    @property
    def history(self) -> list[dict[str, Any]]:
        """The metrics of each iteration so far."""
        return self.journal.history.read()

    @property
    def folder(self) -> RunFolder | None:
        """Where the run is kept, if anywhere."""
        return self.journal.folder

    def parts(self) -> dict[str, Any]:
        """What follows schedules and is saved, by name."""
        return {
            "module": self.module,
            "learner": self.learner,
            "buffer": self.buffer,
            "collector": self.collector,
        }

    def metrics(self) -> dict[str, Any]:
        """The parts' metrics for the iteration that has just ended."""
        metrics = self.collector.metrics() | self.buffer.metrics() | self.learner.metrics()
        now = {name: value for part in self.parts().values() for name, value in part.scheduled().items()}
        return with_scheduled(metrics, now)

    def train(self, until: int | None = None) -> Self:
        """Train until the budget is spent, or to the first iteration's end past `until` steps."""

        def over() -> bool:
            return self._stopping or (self.steps_left <= 0 if until is None else self.steps >= until)

        self._stopping = self.accelerator.interrupted = False
        with contextlib.ExitStack() as stack:
            if (cluster := self.cluster) is not None:  # Its processes wait only for the next `until`.
                stack.push(lambda failed, *_: cluster.release(not failed) if failed or until is None else None)
            stack.enter_context(hardware.threads(self._threads))
            stack.enter_context(signals.deferred(self._interrupt))
            stack.enter_context(self.journal.writing(begun=lambda: self.version > 0))
            self._emit("graftrl_start")
            stack.callback(self._emit, "graftrl_end")
            while not over():
                before = self.steps
                self._iterate()
                try:
                    self._report(before)
                except Exception:  # The run is whole here, so a failed evaluation or callback loses nothing.
                    self.journal.rescue()
                    raise
                best = self.journal.best_steps == self.steps
                if over() or best or self._passed(self.config.checkpoint_every, before):
                    self.journal.checkpoint()
        return self

    def _iterate(self) -> None:
        began, before = time.perf_counter(), self.steps
        for part in (self, *self.parts().values()):
            part.advance(before, self.config.steps)
        with self._random, self.accelerator.steady() if self.steady else contextlib.nullcontext():
            self.step()
            while self.steps - before < self.config.iteration_steps and self.steps_left > 0:
                self.step()
        self.version += 1
        if self.accelerator.mode == "auto" and hardware.gains_from_capture(self.learner):
            self.accelerator.review(self.steps_left / max(self.steps - before, 1))
        self._seconds += time.perf_counter() - began

    def _passed(self, period: int | None, before: int) -> bool:
        return period is not None and self.steps // period > before // period

    def _report(self, before: int) -> None:
        """Evaluate if that is due, log the iteration that began at `before` steps, and tell the listeners."""
        metrics: dict[str, Any] = {"steps": self.steps, "seconds": round(self._seconds, 3)}
        with self.journal.entry(metrics):
            found = self.metrics()
            if clashes := metrics.keys() & found.keys():
                raise GraftError(f"A part has a metric called {clashes.pop()!r}, which is the run's own. Rename it.")
            metrics |= found
            if self._passed(self.config.eval_every, before):
                metrics["eval_return"] = self.evaluate().mean
                self.journal.score(self.steps, metrics["eval_return"])
        self._emit("graftrl_iteration", metrics=metrics)

    def stop(self) -> None:
        """End `train` once this iteration is over."""
        self._stopping = True

    def _interrupt(self) -> None:
        self._stopping = self.accelerator.interrupted = True

    def _emit(self, event: str, **arguments: Any) -> None:
        getattr(registry().manager.hook, event)(algorithm=self, **arguments)
        for callback in self.callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(self, *arguments.values())
            elif event == "graftrl_iteration" and callable(callback):
                callback(self, *arguments.values())

    def evaluate(self, episodes: int | None = None, deterministic: bool = True) -> Evaluation:
        """Play whole episodes on envs of their own. Nothing in the run changes."""
        episodes = self.config.eval_episodes if episodes is None else episodes
        with hardware.threads(self._threads):
            return self.collector.evaluate(self.module, episodes, deterministic)

    def save(self, path: str | Path | None = None) -> Path:
        """Add a checkpoint, never to be dropped, to the run's folder or a new one at `path`. Returns its path."""
        return self.journal.save(path)

    def _snapshot(self) -> dict[str, Any]:
        return {"spaces": self.module.spaces.dump()} | self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        run = {
            "steps": self.steps,
            "version": self.version,
            "seconds": self._seconds,
            "random": self._random.state_dict(),
            "compiled": dict(self.accelerator.chosen),
        } | self.journal.state_dict()
        return {"run": run} | {name: part.state_dict() for name, part in self.parts().items()}

    def load_state_dict(self, state: Any) -> None:
        run = state["run"]
        self.version, self._seconds = run["version"], run["seconds"]
        self.journal.load_state_dict(run)
        self._random.load_state_dict(run["random"])
        self.accelerator.chosen = dict(run["compiled"])
        for name, part in self.parts().items():
            load_part(name, part, state[name])
            part.advance(run["steps"], self.config.steps)
        if self.collector.was_cut:
            self.buffer.cut()

    def close(self) -> None:
        """Free the envs and their workers."""
        if self.cluster is not None:
            self.cluster.release()
        if hasattr(self, "collector"):
            self.collector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load_part(name: str, part: Any, state: Any) -> None:
    """Load a part's state, or say what does not fit."""
    try:
        part.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        if not isinstance(part, torch.nn.Module):
            raise
        _, first, *_ = [*str(error).splitlines(), str(error)]
        advice = "Settings that shape the networks, such as hidden, memory and normalize, cannot change."
        raise GraftError(f"The checkpoint does not fit this {name}. {advice} ({first.strip():.200})") from None
