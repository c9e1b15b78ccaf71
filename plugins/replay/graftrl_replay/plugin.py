import graftrl


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {"buffer": {"replay": "graftrl_replay:TransitionReplay", "item-replay": "graftrl_replay:ReplayBuffer"}}
