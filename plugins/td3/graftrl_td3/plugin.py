import graftrl


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {
        "algorithm": {"td3": "graftrl_td3:TD3"},
        "learner": {"td3": "graftrl_td3:TD3Learner"},
        "module": {"td3": "graftrl_td3:TD3Module"},
    }
