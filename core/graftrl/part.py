"""What all parts share: settings whose schedules move with the run, and the run's context."""

import zlib
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

import graftrl.config
from graftrl.capture.accelerator import Accelerator
from graftrl.schedule import Schedule


@dataclass(frozen=True)
class Context:
    """What a part knows of the run around it."""

    gamma: float = 0.99
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    seeds: np.random.SeedSequence = field(default_factory=np.random.SeedSequence)
    accelerator: Accelerator = field(default_factory=Accelerator)
    gradient_sums: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    """Parameters that several learners train. Each adds its gradient here, and leaves the step to their owner."""

    def spawn(self, name: str) -> Self:
        """A context with seeds of its own. They depend on `name`, not on the order of spawning."""
        key = (*self.seeds.spawn_key, zlib.crc32(name.encode()))
        return replace(self, seeds=np.random.SeedSequence(self.seeds.entropy, spawn_key=key))

    def seed(self, name: str) -> int:
        return int(self.spawn(name).seeds.generate_state(1)[0])

    def stream(self, name: str) -> "RandomStream":
        return RandomStream(self.seed(name), self.device)


class RandomStream:
    """Within `with stream:`, torch draws from this stream; the caller's goes on afterwards, untouched."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generators = {"cpu": torch.default_generator}
        if device.type == "cuda":
            torch.cuda.init()
            self._generators["cuda"] = torch.cuda.default_generators[device.index or 0]
        self._states = {
            name: torch.Generator(generator.device).manual_seed(seed).get_state()
            for name, generator in self._generators.items()
        }

    def __enter__(self) -> None:
        for name, generator in self._generators.items():
            resting = generator.get_state()
            generator.set_state(self._states[name])
            self._states[name] = resting

    def __exit__(self, *exception: object) -> None:
        self.__enter__()

    def state_dict(self) -> dict[str, torch.Tensor]:
        return dict(self._states)

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._states |= {name: state[name] for name in self._states if name in state}


class Part:
    """Checks settings against the class's `Config`, and keeps the scheduled ones up to date."""

    class Config(graftrl.config.Config):
        pass

    config: Config

    def configure(self, settings: dict[str, Any], device: torch.device) -> None:
        config = self.Config.checked(settings)
        self._schedules = {name: value for name, value in config if isinstance(value, Schedule)}
        # As tensors they are inputs of a captured graph, so a new value needs no new compilation.
        present = {name: torch.tensor(line.at(0, 1), device=device) for name, line in self._schedules.items()}
        self.config = config.model_copy(update=present)

    def advance(self, step: int, steps: int) -> None:
        """Called before each iteration, with the steps taken so far and the run's budget."""
        for name, schedule in self._schedules.items():
            if len(schedule.points) > 1:  # A constant is left to whoever else moves it, such as a torch scheduler.
                getattr(self.config, name).fill_(schedule.at(step, steps))

    def scheduled(self) -> dict[str, float]:
        """The present value of each setting that changes over the run."""
        moving = [name for name, schedule in self._schedules.items() if len(schedule.points) > 1]
        return {name: float(getattr(self.config, name)) for name in moving}


def with_scheduled(metrics: dict[str, Any], scheduled: dict[str, float]) -> dict[str, Any]:
    """Metrics with the present values of schedules. One whose name a metric has is logged as `NAME_setting`."""
    return metrics | {f"{name}_setting" if name in metrics else name: value for name, value in scheduled.items()}
