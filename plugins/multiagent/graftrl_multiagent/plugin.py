import re
import sys
from collections.abc import Mapping
from typing import Any

import graftrl

PREFIX = "pettingzoo:"
_CHOICE = re.compile(r"(collector\.)?policies\.[^.]+\.(module|learner|buffer)")


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {
        "algorithm": {"shared-encoder-vpg": "graftrl_multiagent:SharedEncoderVPG"},
        "collector": {"pettingzoo": "graftrl_multiagent:PettingZooCollector"},
        "module": {"shared-encoder": "graftrl_multiagent:SharedEncoderModule"},
        "learner": {"shared-encoder-vpg": "graftrl_multiagent:SharedEncoderLearner"},
        "assembly": {"policies": "graftrl_multiagent:PolicyAssembly"},
        "policy": {"agent": "graftrl_multiagent:AgentPolicy"},
    }


@graftrl.hookimpl
def graftrl_configure(settings: dict[str, Any]) -> None:
    _name_choices(settings)
    _choose_collector(settings)


def _name_choices(settings: dict[str, Any]) -> None:
    """`policies.NAME.learner` is `policies.NAME.learner.type`, or it and that learner's settings would collide."""
    for name in list(settings):
        if _CHOICE.fullmatch(name) and not isinstance(settings[name], Mapping):
            settings[f"{name}.type"] = settings.pop(name)


def _choose_collector(settings: dict[str, Any]) -> None:
    """A PettingZoo env brings its collector, unless the algorithm has a special one."""
    env = settings.get("env", settings.get("collector.env"))
    named = isinstance(env, str) and env.startswith(PREFIX)
    library = sys.modules.get("pettingzoo")
    kind = env if isinstance(env, type) else type(env)
    ours = named or (library is not None and issubclass(kind, library.AECEnv | library.ParallelEnv))
    if ours and "algorithm" in settings and "collector.type" not in settings:
        classes, _ = graftrl.settings.outline("algorithm", settings["algorithm"])
        if classes.get("collector") is graftrl.GymCollector:
            settings["collector.type"] = "graftrl/pettingzoo"
