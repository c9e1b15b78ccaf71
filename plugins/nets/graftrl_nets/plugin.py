import graftrl


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {"module": {"actor-critic": "graftrl_nets:ActorCritic"}}
