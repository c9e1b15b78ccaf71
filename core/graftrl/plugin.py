"""The core's own parts, registered as anyone's are."""

import graftrl


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {
        "collector": {"gym": "graftrl:GymCollector"},
        "buffer": {"rollout": "graftrl:RolloutBuffer"},
        "assembly": {"single": "graftrl:Assembly"},
        "policy": {"gym": "graftrl:Policy"},
    }
