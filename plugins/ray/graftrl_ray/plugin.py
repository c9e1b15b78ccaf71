import graftrl

graftrl_api = 1


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {
        "algorithm": {"appo": "graftrl_ray:APPO"},
        "learner": {"appo": "graftrl_ray:APPOLearner"},
        "cluster": {"ray": "graftrl_ray:RayCluster"},
    }
