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
    """A PettingZoo env brings its collector."""
    env = settings.get("env", settings.get("collector.env"))
    named = isinstance(env, str) and env.startswith(PREFIX)
    library = sys.modules.get("pettingzoo")
    kind = env if isinstance(env, type) else type(env)
    if named or (library is not None and issubclass(kind, library.AECEnv | library.ParallelEnv)):
        settings.setdefault("collector.type", "graftrl/pettingzoo")
