"""`PolicyAssembly`: from the settings of one algorithm to a module, learner and buffer for each policy."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

import graftrl
from graftrl import GraftError, settings
from graftrl_multiagent import encoders
from graftrl_multiagent.buffer import MultiBuffer
from graftrl_multiagent.config import AgentsConfig, PolicyConfig
from graftrl_multiagent.learner import MultiLearner

KINDS = ("module", "learner", "buffer")


class Policies(graftrl.MultiRLModule):
    """Modules that were each made by themselves."""

    frozen: Sequence[str] = ()

    def advance(self, step: int, steps: int) -> None:
        for name in self.members:  # A frozen policy's schedules, such as one for exploring, are over.
            self[name].advance(steps if name in self.frozen else step, steps)


class PolicyAssembly(graftrl.Assembly):
    """If the run's module is a `MultiRLModule`, that and its learner serve all policies, and only buffers are many."""

    def __init__(self, run: settings.Settings, spaces: graftrl.Spaces, context: graftrl.Context) -> None:
        super().__init__(run, spaces, context)
        config: AgentsConfig = run.configs["collector"]
        self._config = config
        self._own = {name: config.policy(name) for name in spaces.members}
        self._trained = [name for name, own in self._own.items() if not own.frozen]
        self._joint = issubclass(run.classes["module"], graftrl.MultiRLModule)
        if self._joint:
            _refuse_for_joint(run.classes["module"], config, self._own)
        kinds = [kind for kind in KINDS if kind in run.classes]
        self._trains = len(kinds) == len(KINDS)
        base = _flat({kind: run.classes[kind] for kind in kinds}, run.configs)
        self._settings = {}
        for name, own in self._own.items():
            # The policies' settings have imported their code already, so any other name of code is refused.
            with _about(name), graftrl.references.only(()):
                inherited, overrides = _layers(base, own.overrides, spaces.members[name])
                if self._trains:
                    self._settings[name] = settings.resolve(overrides, inherited, kinds)
                else:  # An evaluation has no learner to check that one's settings against.
                    self._settings[name] = settings.resolve({}, inherited | overrides, kinds)
            if own.frozen and self._trains:
                with _about(name, " is frozen, so it has only a module to set"), graftrl.references.only(()):
                    settings.resolve(overrides, inherited, ["module"])

    def module(self) -> graftrl.RLModule:
        if self._joint:
            return super().module()
        module = Policies(self.spaces, self.context)
        module.frozen = [name for name in self._own if name not in self._trained]
        shared = _shared_encoders(self.spaces, self._settings)
        for name, member in self.spaces.members.items():
            encoder = shared.get(name)
            with _about(name):
                own = copy.deepcopy(encoder) if name in module.frozen else encoder
                module.members[name] = _member(self._settings[name], member, own, self.context)
        return module

    def learner(self, module: graftrl.RLModule) -> graftrl.Learner:
        if self._joint:
            return super().learner(module)
        assert isinstance(module, graftrl.MultiRLModule)
        makers = {name: functools.partial(self._settings[name].build, "learner") for name in self._trained}
        return MultiLearner(module, makers, self.context)

    def buffer(self) -> MultiBuffer:
        members = {name: self._settings[name].build("buffer", self.context.spawn(name)) for name in self._trained}
        return MultiBuffer(members, self.context)

    def initialize(self, module: graftrl.RLModule) -> None:
        assert isinstance(module, graftrl.MultiRLModule)
        for name, own in self._own.items():
            _refuse_idle_switches(name, own, self._config)
            if own.init_from is not None:
                with _about(name):
                    saved = graftrl.open_checkpoint(own.init_from.expanduser().resolve())
                    names = list(graftrl.Spaces.parse(saved["spaces"]).members)
                    state = saved["module"]
                    if names or own.init_policy is not None:
                        wanted = own.init_policy or (name if name in names else None)
                        state = _state_of(state, _chosen(names, wanted, "init_policy"))
                    graftrl.load_part("module", module[name], state)

    def check_changes(self, before: dict[str, Any]) -> None:
        fixed = ("init_from", "init_policy", "frozen") if self._trains else ("init_from", "init_policy")
        for name, own in self._own.items():
            now, saved = settings.portable(own), before["collector.policies"].get(name, {})
            for key in fixed:
                if own.script is None and (now.get(key) or None) != (saved.get(key) or None):
                    raise GraftError(
                        f"The setting 'policies.{name}.{key}' cannot change: the run has already begun. "
                        "Give it to a new run, which can take this one's weights by init_from."
                    )
        if not self._trains:
            self._refuse_unknown_policies(before)

    def _refuse_unknown_policies(self, before: dict[str, Any]) -> None:
        """An evaluation's lineup may lack saved policies, so it cannot tell a misspelt name from one of those."""
        config, now = self._config, self.settings.dump()
        known = {*self._own, *before["collector.policies"], *config.seats.values()}
        deciding = (f"collector.{key}" for key in ("env", "env_kwargs", "wrappers", "mapping"))
        if config.eval_env is None and all(now[key] == before[key] for key in deciding):
            for name in config.policies.keys() - known:
                raise GraftError(f"policies: no agent has the policy {name!r}. {graftrl.suggest(name, sorted(known))}")

    @classmethod
    def reopen(
        cls, saved: graftrl.Checkpoint, given: dict[str, Any], context: graftrl.Context, policy: str | None
    ) -> tuple[graftrl.RLModule, Any]:
        """Only this policy is made, so the others' code need not be trusted or even be there."""
        spaces, before = graftrl.Spaces.parse(saved["spaces"]), saved["settings"]
        name = _chosen(list(spaces.members), policy, "policy")
        own = before["collector.policies"].get(name, {})
        overrides = {key: value for key, value in own.items() if key not in PolicyConfig.model_fields}
        inherited, overrides = _layers(before, overrides, spaces.members[name])
        resolved = settings.resolve(given, inherited | overrides, ["module"])
        if issubclass(resolved.classes["module"], graftrl.MultiRLModule):
            module = resolved.build("module", spaces, context)[name]
        else:
            encoder = _shared_encoders(spaces, {name: resolved}).get(name)
            module = _member(resolved, spaces.members[name], encoder, context)
        return module, _state_of(saved["module"], name)


def _flat(classes: Mapping[str, Any], configs: Mapping[str, Any]) -> dict[str, Any]:
    """Parts and their settings under full names. Unlike a dump, this keeps objects that no text can name."""
    flat = {f"{kind}.type": part for kind, part in classes.items()}
    return flat | {f"{kind}.{name}": value for kind in classes for name, value in dict(configs[kind]).items()}


def _layers(
    base: dict[str, Any], overrides: dict[str, Any], member: graftrl.Spaces
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a policy inherits, from the run or from an algorithm of its own, and what it sets over that."""
    overrides = settings.flatten(overrides)
    shared = member.extra["shared_size"] is not None
    if shared and overrides.keys() & {"encoder", "module.encoder"}:
        raise GraftError("It has the run's shared encoder. To give it its own, also set its shared_encoder=false.")
    if "algorithm" not in overrides:
        return base, overrides
    classes, values = settings.outline("algorithm", overrides.pop("algorithm"))
    inherited = _flat({kind: classes[kind] for kind in KINDS}, values)
    return inherited | ({"module.encoder": base.get("module.encoder")} if shared else {}), overrides


def _shared_encoders(spaces: graftrl.Spaces, resolved: Mapping[str, settings.Settings]) -> dict[str, nn.Module]:
    sharing = {name: member for name, member in spaces.members.items() if member.extra["shared_size"] is not None}
    configs = {name: own.configs["module"] for name, own in resolved.items() if name in sharing}
    if not configs:
        return {}
    for name, config in configs.items():
        if not hasattr(config, "encoder"):
            module = resolved[name].classes["module"].__name__
            raise GraftError(f"shared_encoder needs a module with an `encoder` setting, and {module} has none.")
    name, config = next(iter(configs.items()))
    size = sharing[name].extra["shared_size"]
    inlets, encoder = encoders.split_encoder(sharing, size, config.encoder, config.critic_only, nn.Tanh)
    return {name: encoders.Stacked(inlet, encoder) for name, inlet in inlets.items()}


def _member(
    resolved: settings.Settings, member: graftrl.Spaces, encoder: nn.Module | None, context: graftrl.Context
) -> graftrl.RLModule:
    config = dict(resolved.configs["module"])
    if member.extra["central"] and (reason := resolved.configs["module"].unused().get("critic_only")):
        raise GraftError(f"The setting 'central_critic' would have no effect: {reason}.")
    config["critic_only"] = encoders.critic_keys(member, config["critic_only"])
    if encoder is None and config.get("encoder") is not None:
        # An encoder that was given as an object is copied, since policies share one only when asked to.
        encoder = encoders.built(copy.deepcopy(config["encoder"]), encoders.own_space(member))
        encoder = nn.Sequential(encoders.Own(member), encoder) if member.extra["wrapped"] else encoder
    if encoder is not None:
        config["encoder"] = encoder
    module: graftrl.RLModule = resolved.classes["module"](member, context, **config)
    return module


def _refuse_for_joint(module: type, config: AgentsConfig, own: Mapping[str, PolicyConfig]) -> None:
    asked = [f"policies.{name}.{key}" for name in own for key in [*own[name].overrides, *["frozen"] * own[name].frozen]]
    if asked := asked + ["shared_encoder"] * config.shared_encoder:
        raise GraftError(
            f"The setting {asked[0]!r} would have no effect: {module.__name__} makes all the policies itself, "
            "and one learner trains them together."
        )


def _refuse_idle_switches(name: str, own: PolicyConfig, config: AgentsConfig) -> None:
    """A policy can be exempt from these, but only the run can turn them on."""
    for key in ("central_critic", "shared_encoder"):
        if key in own.model_fields_set and getattr(own, key) and not getattr(config, key):
            raise GraftError(
                f"The setting 'policies.{name}.{key}' would have no effect: "
                f"give the run {key}=true, and the other policies {key}=false."
            )


def _chosen(names: Sequence[str], wanted: str | None, setting: str) -> str:
    if wanted is None and len(names) > 1:
        raise GraftError(f"The run has several policies. Name one of them as {setting}=NAME: {', '.join(names)}.")
    if wanted is not None and wanted not in names:
        raise GraftError(f"The run has no policy {wanted!r}. {graftrl.suggest(wanted, names)}")
    return wanted or names[0]


def _state_of(state: dict[str, Any], name: str) -> dict[str, Any]:
    start = f"members.{name}."
    return {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}


@contextlib.contextmanager
def _about(name: str, remark: str = "") -> Iterator[None]:
    try:
        yield
    except GraftError as error:
        raise GraftError(f"The policy {name!r}{remark}: {error}") from None
