"""What a workload is made of. Peers' environments import this too, so it needs only the standard library."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

ENVIRONMENTS = {
    "sb": [
        "stable-baselines3==2.9.2",
        "sb3-contrib==2.9.2",
        "sbx-rl==0.28.0",
        "cpprb==11.0.0",
        "gymnasium[mujoco]==1.4.0",
    ],
    "rllib": ["ray[rllib]==2.61.0"],
    "trl": ["trl==1.21.0", "gymnasium==1.4.0"],  # run.py imports every workload, and others need Gymnasium.
}
"""Each peer's virtual environment, which is made on first use."""


@dataclass(frozen=True)
class Contender:
    """`measure(variant)` runs in a process of its own and returns a rate. The best variant counts."""

    measure: Callable[[Any], float]
    environment: str | None = None
    variants: tuple[Any, ...] = (1, 2)


@dataclass(frozen=True)
class Workload:
    description: str
    contenders: dict[str, Contender]
    targets: dict[tuple[str, str], float] = field(default_factory=dict)
    """The least ratio of one contender's rate to another's."""
    unit: str = "steps/s"
    memory_targets: dict[tuple[str, str], float] = field(default_factory=dict)
    """The greatest ratio of one contender's peak resident memory to another's."""


def pairs(
    description: str, peer: str, cases: dict[str, tuple[Contender, Contender]], target: float = 1, unit: str = "steps/s"
) -> Workload:
    """A workload of several cases, in each of which graftrl meets a peer."""
    names = {case: (f"graftrl, {case}", f"{peer}, {case}") for case in cases}
    contenders = {name: contender for case in cases for name, contender in zip(names[case], cases[case], strict=True)}
    return Workload(description, contenders, dict.fromkeys(names.values(), target), unit)


def steady_rate(train_until: Callable[[int], int], warm_up: int, timed: int) -> float:
    """Steps a second after the warm-up. `train_until(n)` trains to at least n steps, and returns the count."""
    before = train_until(warm_up)
    began = time.perf_counter()
    after = train_until(before + timed)
    return (after - before) / (time.perf_counter() - began)


def calls_a_second(call, seconds=0.5):
    for _ in range(200):
        call()
    calls, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        for _ in range(100):
            call()
        calls += 100
    return calls / elapsed


def per_second(amount: float, work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return amount / (time.perf_counter() - began)


def graftrl_rate(algorithm: Any, env: Any, warm_up: int, timed: int, **settings: Any) -> float:
    """With the budget of a long run, so that `accelerate=auto` chooses as it would for one."""
    import graftrl

    with graftrl.make(algorithm, env, **{"steps": 1_000_000, "seed": 0, "quiet": True} | settings) as run:
        return steady_rate(lambda steps: run.train(until=steps).steps, warm_up, timed)


def stable_baselines_rate(model: Any, threads: int, warm_up: int, timed: int) -> float:
    """For SB3, sb3-contrib and SBX. JAX sizes its own thread pool."""
    import torch

    torch.set_num_threads(threads)

    def train_until(steps: int) -> int:
        return int(model.learn(steps - model.num_timesteps, reset_num_timesteps=False).num_timesteps)

    return steady_rate(train_until, warm_up, timed)


def rllib_rate(config: Any, runners: int, warm_up: int, timed: int) -> float:
    import ray
    import torch

    torch.set_num_threads(1)
    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    algorithm = config.env_runners(num_env_runners=runners).debugging(seed=0).build_algo()

    def train_until(steps: int) -> int:
        while (taken := algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]) < steps:
            pass
        return int(taken)

    return steady_rate(train_until, warm_up, timed)
