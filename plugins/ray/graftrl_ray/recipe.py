"""`Recipe`: what another process needs to make a run's parts."""

import dataclasses
import sys
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec, load_env_creator

import graftrl
from graftrl.settings import Settings


class Recipe:
    def __init__(self, run: graftrl.Algorithm, kinds: tuple[str, ...], device: str) -> None:
        classes, configs = run.settings.classes, run.settings.configs
        self.settings = Settings({kind: classes[kind] for kind in kinds}, {kind: configs[kind] for kind in kinds})
        self.spaces = run.module.spaces
        self._run = run.config.gamma, device, run.config.seed, run.config.accelerate, run.config.threads
        self._specs = _specs_for(getattr(configs["collector"], "env", None))

    def enter(self) -> graftrl.Context:
        """Set this process up as the run's own is. Returns a context with the run's seeds."""
        gamma, device, seed, accelerate, threads = self._run
        torch.set_num_threads(threads or 1)
        gymnasium.registry.update(self._specs)
        return graftrl.Context(
            gamma, torch.device(device), np.random.SeedSequence(seed), graftrl.Accelerator(accelerate)
        )

    def assembly(self, context: graftrl.Context) -> graftrl.Assembly:
        return graftrl.assembly_of(self.spaces)(self.settings, self.spaces, context)


def _specs_for(env: Any) -> dict[str, EnvSpec]:
    """The envs that a new process may not find registered: the one that is named, and a script's own."""
    named = env.rpartition(":")[2] if isinstance(env, str) else None
    specs = {}
    for key, spec in gymnasium.registry.items():
        maker = spec.entry_point
        source = maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")
        if source == "__main__" or source.startswith("graftrl_file_"):
            by_value: Any = load_env_creator(maker) if isinstance(maker, str) else maker
            specs[key] = dataclasses.replace(spec, entry_point=by_value)
        elif named in (spec.id, spec.id.rpartition("-v")[0]) or (isinstance(maker, str) and _is_foreign(source)):
            specs[key] = spec
    return specs


def _is_foreign(module: str) -> bool:
    """Whether it is of a package that this process imported, and that registered its envs then."""
    package = module.partition(".")[0]
    return package != "gymnasium" and package in sys.modules
