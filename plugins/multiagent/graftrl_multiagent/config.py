"""The settings of a run with several agents."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

import graftrl
from graftrl_multiagent.making import EnvSetting

RANDOM = "random"
RULES = ("prefix", "one", "each")


def _word_or_code(words: tuple[str, ...], expected: str) -> BeforeValidator:
    """A word is kept as it is, since a checkpoint that named a function for it would need trust."""

    def check(written: Any) -> Any:
        if isinstance(written, str) and written.lower() in words:
            return written.lower()
        if not callable(code := _with_code(written)):
            raise ValueError(f"expected {', '.join(words)}, or a function {expected}")
        return code

    return BeforeValidator(check)


def _with_code(value: Any) -> Any:
    """Code is imported now, while the rule on trusting a checkpoint applies, and is saved under its full name."""
    if isinstance(value, Mapping):
        return {name: _with_code(item) for name, item in value.items()}
    return graftrl.references.resolve(value) if isinstance(value, str) and ":" in value else value


class PolicyConfig(graftrl.Config):
    """One policy's own settings. Any others are `algorithm`, or those of its module, learner and buffer."""

    model_config = pydantic.ConfigDict(extra="allow")

    frozen: bool = False
    """It acts, but does not learn."""
    script: Annotated[Any, _word_or_code((RANDOM,), "from a Turn to an action")] | None = None
    """A function from a `Turn` to an action, or random. The policy then has no module."""
    init_from: Path | None = None
    """A run or checkpoint whose weights it starts from in a new run."""
    init_policy: str | None = None
    """Which policy of that run; none means its only one, or the one of the same name."""
    central_critic: bool = True
    """False exempts it from the run's central_critic."""
    shared_encoder: bool = True
    """False exempts it from the run's shared_encoder."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _import_code(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping):
            return settings
        flat = graftrl.settings.flatten(settings)
        return {name: item if name in cls.model_fields else _with_code(item) for name, item in flat.items()}

    @pydantic.model_validator(mode="after")
    def _all_used(self) -> "PolicyConfig":
        given = self.model_fields_set | set(self.overrides)
        if self.script is not None and given != {"script"}:
            raise ValueError(f"a scripted policy has no use for {', '.join(sorted(given - {'script'}))}")
        if self.init_policy is not None and self.init_from is None:
            raise ValueError("init_policy needs init_from")
        return self

    @property
    def overrides(self) -> dict[str, Any]:
        return self.model_extra or {}

    def unused(self) -> dict[str, str]:
        return {name: "it is not set" for name in type(self).model_fields if name not in self.model_fields_set}


class AgentsConfig(graftrl.GymCollector.Config):
    env: EnvSetting
    """pettingzoo:ID, or a function or class that makes a ParallelEnv or an AECEnv."""
    eval_env: EnvSetting | None = None
    """The env to evaluate on, made with the same env_kwargs and wrappers; none means `env`."""
    vector: Literal["sync"] = "sync"
    """The envs run in this process."""
    mapping: Annotated[Any, _word_or_code(RULES, "from an agent to a policy's name (see also seats)")] = "prefix"
    """Who shares a policy: prefix (names alike but for a last number), one, each, or a function of the agent."""
    seats: dict[str, str] = {}
    """Exceptions to the mapping: from an agent's name, or how it begins, to a policy's name or random."""
    policies: dict[str, PolicyConfig] = {}
    """Each policy's own settings, as policies.NAME.lr=1e-3; also frozen, script, init_from and algorithm."""
    central_critic: bool = False
    """Show the critics the env's state(), which the actors do not see. With PPO this is MAPPO."""
    shared_encoder: bool = False
    """Give the policies one encoder: the module's `encoder`, or else one layer."""
    shared_size: graftrl.Count = 64
    """The width of that layer, and of the input layers that differing observations get."""
    pool_size: Annotated[int, Field(ge=0)] = 0
    """Past versions of the policies to keep as opponents."""
    pool_every: graftrl.Count = 10_000
    """Steps between the versions that are offered to the pool."""
    pool_share: graftrl.Probability = 0.5
    """The share of episodes that are played against a past version."""

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not self.shared_encoder:
            unused["shared_size"] = "no encoder is shared unless shared_encoder=true"
        if not self.pool_size:
            unused |= dict.fromkeys(("pool_every", "pool_share"), "there is no pool unless pool_size=N")
        return unused

    def policy(self, name: str) -> PolicyConfig:
        if name in self.policies:
            return self.policies[name]
        return PolicyConfig(script=RANDOM) if name == RANDOM and RANDOM in self.seats.values() else PolicyConfig()
