import graftrl


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {"algorithm": {"ppo": "graftrl_ppo:PPO"}, "learner": {"ppo": "graftrl_ppo:PPOLearner"}}
