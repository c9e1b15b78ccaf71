import graftrl


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {
        "algorithm": {"reinforce": "graftrl_reinforce:Reinforce"},
        "learner": {"reinforce": "graftrl_reinforce:ReinforceLearner"},
        "module": {"tempered-actor-critic": "graftrl_reinforce:TemperedActorCritic"},
    }
