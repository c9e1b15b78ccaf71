import graftrl


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {
        "algorithm": {"sac": "graftrl_sac:SAC"},
        "learner": {"sac": "graftrl_sac:SACLearner"},
        "module": {"sac": "graftrl_sac:SACModule"},
    }
