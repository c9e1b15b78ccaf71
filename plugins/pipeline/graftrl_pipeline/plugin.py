import graftrl


@graftrl.hookimpl
def graftrl_parts() -> dict[str, dict[str, str]]:
    return {
        "algorithm": {"pipeline": "graftrl_pipeline:Pipeline"},
        "collector": {"teaching": "graftrl_pipeline:TeachingCollector"},
        "learner": {"dagger": "graftrl_pipeline:DAggerLearner"},
        "buffer": {"stream": "graftrl_pipeline:Stream"},
    }
