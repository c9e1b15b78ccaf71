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
from graftrl.collector import Collector, Evaluation
from graftrl.config import Count
from graftrl.errors import GraftError
from graftrl.learner import Learner
from graftrl.module import RLModule
from graftrl.part import Context, Part, with_scheduled
from graftrl.progress import ProgressDisplay
from graftrl.registry import registry
from graftrl.run_folder import History, RunFolder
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
        """Torch's threads while training; none means one for small networks, and all for large ones."""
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

    config: Config
    collector: Collector
    assembly: Assembly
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
        self.changed: dict[str, Any] = {}
        """Settings changed on resuming, which the next line of metrics records."""
        self.log = History()
        self.folder: RunFolder | None = None
        self._copies: dict[Path, RunFolder] = {}
        self._seconds = 0.0
        self._best_steps: int | None = None
        self._best_return: float | None = None
        self._stopping = self._training = False
        self._build(hardware.device(settings.configs["algorithm"].device))
        # Which device is faster depends on the networks, which are known only once they are built.
        if self.config.device == "auto" and (faster := hardware.best_device(self.module)) != self.context.device:
            self.close()
            self._build(faster)
        self._threads = self.config.threads or hardware.best_threads(self.module)

    def _build(self, device: torch.device) -> None:
        self.configure(dict(self.settings.configs["algorithm"]), device)
        self.accelerator = Accelerator(self.config.accelerate)
        self.context = Context(self.config.gamma, device, np.random.SeedSequence(self.config.seed), self.accelerator)
        self._random = self.context.stream("learning")
        try:
            with self.context.stream("weights"), hardware.threads(1):
                self.setup()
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
        self.collector = self.settings.build("collector", self.context)
        spaces = self.collector.spaces
        self.assembly = assembly_of(spaces)(self.settings, spaces, self.context)
        self.module = self.assembly.module()
        self.learner = self.assembly.learner(self.module)
        self.buffer = self.assembly.buffer()
        self.buffer.attach(self.module)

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
        return self.log.read()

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
            stack.enter_context(hardware.threads(self._threads))
            stack.enter_context(signals.deferred(self._interrupt))
            if self.folder is not None:
                stack.enter_context(self.folder.locked())
                if self.folder.last is None:
                    stack.push(self._discard_if_stillborn)
                if self.folder.last is None or self.changed:
                    self._checkpoint(self.folder)
                self.folder.describe(self.settings.dump(), self.log)
            self._training = True
            stack.callback(setattr, self, "_training", False)
            self._emit("graftrl_start")
            stack.callback(self._emit, "graftrl_end")
            while not over():
                before = self.steps
                self._iterate()
                try:
                    self._report(before)
                except Exception:  # The run is whole here, so a failed evaluation or callback loses nothing.
                    if self.folder is not None:
                        with contextlib.suppress(GraftError):  # On a full disk, the first error says it best.
                            self.folder.describe(self.settings.dump(), self.log)
                            self._checkpoint(self.folder)
                    raise
                due = over() or self._best_steps == self.steps or self._passed(self.config.checkpoint_every, before)
                if self.folder is not None and due:
                    self._checkpoint(self.folder)
        return self

    def _discard_if_stillborn(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """A run that fails in its first iteration leaves its folder free for the next attempt."""
        if isinstance(error, Exception) and self.version == 0 and self.folder is not None:
            self.folder.discard()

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
        try:
            found = self.metrics()
            if clashes := metrics.keys() & found.keys():
                raise GraftError(f"A part has a metric called {clashes.pop()!r}, which is the run's own. Rename it.")
            metrics |= found
            if self._passed(self.config.eval_every, before):
                metrics["eval_return"] = self.evaluate().mean
                if self._best_return is None or metrics["eval_return"] > self._best_return:
                    self._best_steps, self._best_return = self.steps, metrics["eval_return"]
        finally:
            if self.changed:
                metrics["changed"], self.changed = self.changed, {}
            line = self.log.append(metrics)
        if self.folder is not None:
            self.folder.log(line)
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
        folder = self.folder
        if path is not None and (folder is None or Path(path).expanduser().resolve() != folder.path):
            place = Path(path).expanduser().resolve()
            folder = self._copies.setdefault(place, RunFolder(place))
        if folder is None:
            raise GraftError("This run has no folder. Give `save` a path.")
        with contextlib.nullcontext() if self._training and folder is self.folder else folder.locked():
            if folder.last is not None:  # The metrics that a checkpoint counts must be there before it is.
                folder.describe(self.settings.dump(), self.log)
            saved = self._checkpoint(folder, keep=True)
            folder.describe(self.settings.dump(), self.log)
            return saved

    def _checkpoint(self, folder: RunFolder, keep: bool = False) -> Path:
        state = {"settings": self.settings.dump(), "spaces": self.module.spaces.dump()} | self.state_dict()
        path = folder.save(state, self.steps, self.config.keep_checkpoints, self._best_steps, keep)
        self._emit("graftrl_checkpoint", path=path)
        return path

    def state_dict(self) -> dict[str, Any]:
        run = {
            "steps": self.steps,
            "version": self.version,
            "seconds": self._seconds,
            "best_steps": self._best_steps,
            "best_return": self._best_return,
            "changed": self.changed,
            "random": self._random.state_dict(),
            "compiled": dict(self.accelerator.chosen),
        }
        return {"run": run} | {name: part.state_dict() for name, part in self.parts().items()}

    def load_state_dict(self, state: Any) -> None:
        run = state["run"]
        self.version, self._seconds, self.changed = run["version"], run["seconds"], run["changed"]
        self._best_steps, self._best_return = run["best_steps"], run["best_return"]
        self._random.load_state_dict(run["random"])
        self.accelerator.chosen = dict(run["compiled"])
        for name, part in self.parts().items():
            load_part(name, part, state[name])
            part.advance(run["steps"], self.config.steps)
        if self.collector.was_cut:
            self.buffer.cut()

    def forget_best(self) -> None:
        """Let the next evaluation be the best, whatever came before."""
        self._best_steps = self._best_return = None

    def close(self) -> None:
        """Free the envs and their workers."""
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
