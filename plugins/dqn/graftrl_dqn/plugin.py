import graftrl


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {
        "algorithm": {"dqn": "graftrl_dqn:DQN"},
        "learner": {"dqn": "graftrl_dqn:DQNLearner"},
        "module": {"dqn": "graftrl_dqn:DQNModule"},
    }
