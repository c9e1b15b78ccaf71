import sys
from typing import Any

import graftrl

PREFIX = "pettingzoo:"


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
    """A PettingZoo env brings its collector, unless the algorithm has a special one."""
    env = settings.get("env", settings.get("collector.env"))
    named = isinstance(env, str) and env.startswith(PREFIX)
    library = sys.modules.get("pettingzoo")
    kind = env if isinstance(env, type) else type(env)
    ours = named or (library is not None and issubclass(kind, library.AECEnv | library.ParallelEnv))
    if ours and "collector.type" not in settings:
        classes, _ = graftrl.settings.outline("algorithm", settings.get("algorithm"))
        if classes.get("collector") is graftrl.GymCollector:
            settings["collector.type"] = "graftrl/pettingzoo"
