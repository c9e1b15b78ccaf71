import graftrl


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {"algorithm": {"vpg": "graftrl_vpg:VPG"}, "learner": {"vpg": "graftrl_vpg:VPGLearner"}}
